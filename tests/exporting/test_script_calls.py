"""Under run.py, calls are fast as scripts make them: with gradients on, in training mode, or under their autocast."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from bench_runner.exporting.describing import CannotApply, describe
from bench_runner.exporting.members import Member
from bench_runner.exporting.signatures import binding_of
from bench_runner.portable.arguments import Called, CallForm, tensors_within
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.calling import Argument, Runner
from bench_runner.portable.exported_module import OtherModel
from bench_runner.portable.precision import taking
from bench_runner.portable.script_path import ScriptForward, ScriptPath

pytestmark = pytest.mark.quick
X = torch.randn(2, 8, generator=torch.Generator().manual_seed(1))
ARGUMENTS = [Argument("x", ["batch", 8], [2, 8])]
SCALE = 2.0


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 8)
        self.middle = middle or nn.Dropout(0.0)
        self.last = nn.Linear(8, 8)
        self.register_buffer("offset", torch.ones(8), persistent=False)

    def forward(self, x):
        hidden = self.middle(self.first(x).tanh())
        y = self.last(hidden) * SCALE + self.offset
        return {"y": y, "seen": hidden.detach(), "best": y.argmax(1)}


def described(net, args=(X,), autocast=None):
    measured = Called(copy.deepcopy(net).eval(), CallForm.of((args, {})))
    member = Member("", "", SimpleNamespace(takes_module=False), ARGUMENTS, is_quantized=False)
    with torch.no_grad():
        inputs = tuple(tensors_within(args))
        return measured, describe(measured, member, binding_of(measured, 1, True), inputs, True, autocast)


def applied(net, args=(X,), autocast=None):
    """Gives the module a program that is a copy of it. Returns the counts, and the stand-in for the script's run."""
    measured, exported = described(net, args, autocast)
    runner = Runner(taking(measured, torch.float32), ARGUMENTS, CallContext("cpu"), takes="any size")
    script = SimpleNamespace(has_optimizer=False, make_call=lambda call: call.proceed())
    forward = ScriptForward(ScriptPath(exported, exported.recognise(net), lambda _: runner, script), script)
    return forward.counts, script


def fast_and_original(counts):
    calls = counts.so_far()
    return calls["fast"], calls["original"]


@pytest.fixture(autouse=True)
def with_gradients():
    with torch.enable_grad():
        yield


def test_a_forgotten_no_grad_is_fast_and_its_gradients_are_right():
    net = Net().eval()
    plain = Net().eval()
    counts, _ = applied(net)

    def gradients(module):
        hooked = []
        module.last.bias.register_hook(hooked.append)
        x = X.clone()
        output = module(x)
        assert [value.requires_grad for value in output.values()] == [True, False, False]
        y = module(output["y"].relu_())["y"]  # The weights count in both calls.
        (slope,) = torch.autograd.grad(y.square().sum(), module.first.weight, create_graph=True)
        (y.sum() + slope.square().sum()).backward()
        return [weight.grad for weight in module.parameters()], hooked

    torch.testing.assert_close(gradients(net), gradients(plain), rtol=1e-4, atol=1e-4)
    assert fast_and_original(counts) == (2, 0)
    net(X)
    assert fast_and_original(counts) == (2, 1)


def test_a_script_that_wants_its_gradients_gets_its_own_code():
    net = Net().eval()
    counts, script = applied(net)
    net(X.clone().requires_grad_())
    script.has_optimizer = True
    net(X)
    assert fast_and_original(counts) == (0, 2)
    with torch.no_grad():
        net(X)
    assert fast_and_original(counts) == (1, 2)


class PadsInEval(nn.Module):
    """No probe of two items shows what it does."""

    def forward(self, x):
        return -x if len(x) > 4 and self.training else x


def noisy(layer, x):
    return functional.dropout(x, 1e-9, layer.training)


class AsksAFunction(nn.Module):
    def forward(self, x):
        return noisy(self, x)


@pytest.mark.parametrize(
    ("middle", "is_same"),
    [
        (nn.Dropout(0.0), True),
        (nn.LayerNorm(8), True),
        (nn.Dropout(0.1), False),
        (nn.BatchNorm1d(8), False),
        (PadsInEval(), False),
        (AsksAFunction(), False),
    ],
)
def test_training_mode_is_fast_only_where_it_computes_the_same(middle, is_same):
    net = Net(middle)
    counts, _ = applied(net)
    net(X)
    assert fast_and_original(counts) == (is_same, not is_same)


def test_a_dropout_rate_that_is_raised_later_counts():
    net = Net()
    counts, _ = applied(net)
    net(X)
    net.middle.p = 1.0
    assert not net(X)["seen"].any() and fast_and_original(counts) == (1, 1)


@torch.inference_mode()
def test_under_the_scripts_own_autocast_the_outputs_have_its_types():
    with torch.inference_mode(False):
        net = Net().eval()
        counts, _ = applied(net, autocast=torch.bfloat16)
    for x in (X, X.bfloat16()):
        with torch.autocast("cpu", torch.bfloat16):
            found = net(x)
            wanted = Net.forward(net, x)
        assert [x.dtype for x in found.values()] == [x.dtype for x in wanted.values()]
        torch.testing.assert_close(found["y"], wanted["y"], atol=0.05, rtol=0)
    assert net(X)["seen"].dtype == torch.float32
    with torch.autocast("cpu", torch.float16):
        net(X)
    assert counts.so_far()["original"] == 1


class Updates(Net):
    def forward(self, features):
        features["y"] = self.first(features["x"])
        return features


class UpdatesAndHides(Updates):
    def forward(self, features):
        return super().forward(features)["y"]


@torch.no_grad()
def test_a_dict_that_the_model_fills_is_filled():
    net = Updates().eval()
    counts, _ = applied(net, ({"x": X},))
    features = {"x": X * 2}
    assert net(features) is features and torch.equal(features["y"], net.first(X * 2))
    assert fast_and_original(counts) == (1, 0)
    with pytest.raises(CannotApply, match="features"):
        described(UpdatesAndHides(), ({"x": X},))


class Scatters(nn.Module):
    """Writes into a tensor of its own, and branches on a value."""

    def forward(self, x):
        spread = torch.zeros(x.shape)
        spread[:, ::2] = x.sort().values[:, :4]
        return spread * x.new_ones(8) if x.abs().max() < 1e6 else x


def test_a_module_is_recognised_by_its_operations_with_nothing_computed(monkeypatch):
    measured, exported = described(Net(Scatters()))
    exported = replace(exported, operations=None).with_operations(measured.inner)
    with torch.profiler.profile() as profiler:
        recognised = exported.recognise(Net(Scatters()))
    assert not {"aten::linear", "aten::sort"} & {event.name for event in profiler.events()}
    assert recognised.convert({"seen": X.double()})["seen"].dtype == torch.float32

    other_buffer = Net(Scatters())
    other_buffer.offset[3] = 2
    with pytest.raises(OtherModel, match="another y"):
        exported.recognise(other_buffer)
    monkeypatch.setitem(globals(), "SCALE", 2.000001)  # Only the computed probe takes that for rounding.
    exported.recognise(Net(Scatters()))
    monkeypatch.setitem(globals(), "SCALE", 2.1)
    with pytest.raises(OtherModel, match="another y"):
        exported.recognise(Net(Scatters()))
