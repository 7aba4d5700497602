"""`apply` gives the user's own module the program's speed, and its own result wherever the program does not hold."""

import copy
import functools
import inspect
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from bench_runner.portable.switches import attribute
from tests.exported_models import Doubles, Pair, Remembers, Result, Scorer
from tests.exporting.written import written
from tests.harness import convnet, exported

pytestmark = pytest.mark.filterwarnings("ignore:.*no speed-up")
X = torch.randn(2, 16, generator=torch.Generator().manual_seed(1))
AMP = [*exported("Scorer"), "batch_size=2", "precision=amp_bf16"]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Its program computes in bf16, so a result shows which code gave it."""
    return written(tmp_path_factory.mktemp("amp"), *AMP)


@pytest.fixture
def net(export):
    return export.apply(Scorer().eval())


def scores(net, x=X, **keywords):
    with torch.no_grad():
        return net(x, **keywords).scores


def own_scores(net, x=X, **keywords):
    with torch.no_grad():
        return Scorer.forward(net, x, **keywords).scores


def assert_fast(export, net):
    before = export.calls(net)["fast"]
    assert 1e-5 < (scores(net) - own_scores(net)).abs().max() < 0.05
    assert export.calls(net)["fast"] == before + 1


def assert_own(export, net, call=scores):
    before = export.calls(net)
    found = call(net)
    after = export.calls(net)
    assert (after["fast"], after["original"]) == (before["fast"], before["original"] + 1)
    assert sum(after["reasons"].values()) == after["original"]
    return found


def test_only_forward_changes(export):
    net = Scorer().eval()
    attributes = dict(vars(net))
    state = copy.deepcopy(net.state_dict())
    random_state = torch.get_rng_state()
    seen = []
    net.register_forward_hook(lambda *_: seen.append(1))
    assert export.apply(net) is net and type(net) is Scorer and not seen
    assert vars(net).keys() - attributes.keys() == {"forward"} and net.last_width is None
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(inspect.signature(net.forward).parameters) == ["x", "scale"] and net.forward.__name__ == "forward"
    with torch.inference_mode():
        output = net(torch.randn(5, 16))
    assert type(output) is Result and output.scores.dtype == torch.float32 and output.name == "result"
    assert [type(pair) for pair in output.kept["pairs"]] == [Pair] * 5 and seen == [1]
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert json.loads(json.dumps(export.calls(net))) == {"fast": 1, "original": 0, "reasons": {}}

    assert export.remove(export.remove(net)) is net and vars(net).keys() == attributes.keys()
    assert torch.equal(scores(net), own_scores(net))


def test_it_finds_the_module_within_its_holder(export):
    other = Scorer().eval()
    nn.init.zeros_(other.head.bias)
    holder = nn.ModuleDict({"other": other, "ours": Scorer().eval()})
    assert export.apply(holder) is holder and "forward" not in vars(other)
    assert_fast(export, holder["ours"])
    assert export.calls(holder)["fast"] == 1
    with pytest.raises(TypeError, match="Module"):
        export.apply("a name")


def changed(change):
    net = Scorer().eval()
    with torch.no_grad():
        change(net)
    return net


class Halves(Scorer):
    def embed(self, x):
        return super().embed(x) / 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: changed(lambda net: net.body[3].weight[7, 7].add_(1e-6)), "body.3.weight"),
        (lambda: Scorer().bfloat16(), "bfloat16"),
        (lambda: Scorer().to("meta"), "no values"),
        (lambda: Scorer(limit=50), "config.limit"),  # which no probe would show
        (lambda: Scorer(activation=nn.ReLU6), "ReLU6"),
        (lambda: changed(lambda net: net.body.append(nn.Hardtanh(-50, 50))), "5 layers"),
        (lambda: changed(lambda net: setattr(net, "more", nn.Linear(2, 2))), "more."),
        (lambda: changed(lambda net: net.offset.zero_()), "another scores"),
        (Halves, "another scores"),
        (lambda: nn.Linear(16, 16), "Scorer"),
    ],
)
def test_another_model_is_refused_and_left_as_it_is(export, make, cause):
    net = make()
    with pytest.raises(ValueError, match=cause):
        export.apply(net)
    assert "forward" not in vars(net)


def test_what_cannot_change_the_result_is_no_difference(export):
    net = Scorer(limit=100)
    net.config.note = "another"
    net.body[2].p = 0.1
    assert_fast(export, export.apply(net).eval())


def test_calls_that_were_not_proven_go_to_the_users_code(export, net):
    assert torch.equal(assert_own(export, net, lambda net: scores(net, scale=2)), 2 * own_scores(net))
    assert torch.equal(assert_own(export, net, lambda net: scores(net, X[None])), own_scores(net, X[None]))
    assert assert_own(export, net, lambda net: net(X).scores).requires_grad
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(assert_own(export, net), own_scores(net))
    assert_own(
        export, net, lambda net: torch.jit.trace(lambda x: scores(net.requires_grad_(False), x), X, check_trace=False)
    )
    assert_own(export, net, lambda net: torch.vmap(lambda x: scores(net, x))(X[None]))
    with pytest.raises(RuntimeError, match="dtype"):
        scores(net, X.double())
    with pytest.raises(TypeError, match="unknown"):
        scores(net, unknown=1)
    assert len(export.calls(net)["reasons"]) == 7
    assert not net(x=X, scale=1).scores.requires_grad and export.calls(net)["fast"] == 1


def test_each_reason_warns_once(export, net):
    with pytest.warns(UserWarning, match="scale") as caught:
        for scale in (2, 3):
            scores(net, scale=scale)
    assert len(caught) == 1


def swap_layer(net):
    layer = net.body[1]
    net.body[1] = nn.Tanh()
    return lambda: net.body.__setitem__(1, layer)


def setting(path, value):
    def change(net):
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, net)
        before = getattr(owner, name)
        setattr(owner, name, value)
        return lambda: setattr(owner, name, before)

    return change


def replacing_forward(net):
    net.head.forward = torch.tanh
    return lambda: delattr(net.head, "forward")


def negating(tensor):
    tensor.neg_()
    return tensor.neg_


@pytest.mark.parametrize(
    "change",
    [
        lambda net: negating(net.head.weight.detach()[5, 5]),
        lambda net: negating(net.head.weight.data),
        lambda net: negating(net.offset),
        setting("head.bias", nn.Parameter(torch.zeros(16))),
        setting("head.bias.data", torch.zeros(16)),
        setting("config.limit", 0.5),
        swap_layer,
        replacing_forward,
        lambda net: net.body[0].register_forward_hook(lambda *call: -call[2]).remove,
        lambda net: net.head.register_forward_pre_hook(lambda _, inputs: -inputs[0]).remove,
        lambda net: nn.modules.module.register_module_forward_hook(lambda *_: None).remove,
        lambda net: net.train().eval,
        lambda net: net.body[2].train().eval,
    ],
)
def test_a_change_after_apply_is_followed_until_it_is_undone(export, net, change):
    assert_fast(export, net)
    undo = change(net)
    try:
        for _ in range(2):
            torch.manual_seed(0)
            found = assert_own(export, net)
            torch.manual_seed(0)
            assert torch.equal(found, own_scores(net))
    finally:
        undo()
    assert_fast(export, net)


def test_moving_and_casting(export, net):
    assert_fast(export, net.to("cpu").float().eval())
    assert assert_own(export, net.double(), lambda net: scores(net, X.double())).dtype == torch.float64
    assert_fast(export, net.float())


def test_weights_that_the_program_still_shares_are_watched(export, net):
    left = net.head.weight.data
    net.head.weight.data = left.clone()
    assert_fast(export, net)
    left.neg_()
    assert torch.equal(assert_own(export, net), own_scores(net))


def test_a_copy_and_a_pickle_are_plain_modules_with_their_own_weights(export, net):
    file = io.BytesIO()
    torch.save(net, file)
    assert b"support_" not in file.getvalue()
    for other in (copy.deepcopy(net), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_fast(export, export.apply(other))
        export.remove(other)
        nn.init.zeros_(other.head.weight)
        assert torch.equal(scores(other), own_scores(other))
    assert_fast(export, net)


def test_other_wrappers_of_forward_stay(export):
    def wrap(net):  # as accelerate does
        net._old_forward = net.forward
        wrapper = functools.partial(lambda module, *args, **kwargs: module._old_forward(*args, **kwargs), net)
        net.forward = functools.update_wrapper(wrapper, net.forward)
        return wrapper

    net = Scorer().eval()
    first = wrap(net)
    assert_fast(export, export.apply(net))
    assert export.remove(net).forward is first

    net = export.apply(Scorer().eval())
    later = wrap(net)
    assert_fast(export, net)
    assert_fast(export, export.apply(net))
    assert export.remove(net).forward is later and torch.equal(scores(net), own_scores(net))

    net.forward = lambda x: Scorer.forward(net, -x)
    with pytest.raises(ValueError, match="another scores"):
        export.apply(net)


def test_another_export_takes_the_place_of_the_first(export, net):
    traced = written("traced", *exported("Scorer"), "batch_size=2", "precision=bf16")
    traced.apply(traced.apply(net))
    assert_fast(traced, net)
    assert net.head.weight.dtype == torch.float32 and export.calls(net) == traced.calls(net)
    assert "forward" not in vars(export.remove(net))


def test_it_reads_no_copy_of_the_model_and_replaces_the_method_that_was_measured():
    export = written("out", *AMP, "model.method=embed")
    (export.HERE / "original.pt").unlink()
    net = export.apply(Scorer().eval())
    assert "forward" not in vars(net)
    assert 1e-5 < (scores(net) - scores(Scorer().eval())).abs().max() < 0.05 and export.calls(net)["fast"] == 1


def test_a_fixed_program_takes_its_own_shape_and_an_input_is_changed_once():
    export = written("out", *exported("Doubles"), "batch_size=2", "optimize=jit")
    plain = Doubles().eval()
    plain.load_state_dict(export.storage.read(export.HERE / "original.pt").state_dict())
    net = export.apply(copy.deepcopy(plain))
    loaded = export.load()
    for x in (X, X * 1000, X[:1], X.repeat(3, 1)):  # The second takes the other branch.
        for forward in (net, loaded):
            given = x.clone()
            with torch.no_grad():
                torch.testing.assert_close(forward(given), plain(x.clone()))
            assert torch.equal(given, 2 * x)
    assert export.calls(net)["fast"] == export.calls(loaded)["fast"] == 1


def test_the_layout_of_weights_and_outputs_stays():
    export = written("out", *convnet(), "suite=inference", "optimize=channels_last")
    net = export.storage.read(export.HERE / "original.pt")
    x = torch.randn(3, 3, 9, 9)
    with torch.no_grad():
        wanted = net(x)
        torch.testing.assert_close(export.apply(net)(x), wanted)
    assert all(weight.is_contiguous() for weight in net.parameters()) and export.calls(net)["fast"] == 1


def test_buffers_that_calls_write_to_are_no_weights():
    export = written("out", *exported("TracksItsInput"), "batch_size=2")
    net = export.storage.read(export.HERE / "original.pt")
    with torch.no_grad():
        wanted = net(X)
        assert torch.equal(export.apply(net)(X), wanted) and export.calls(net)["fast"] == 1


def test_a_model_with_a_state_is_refused():
    export = written("out", *exported("Remembers"))
    with pytest.raises(Exception, match="keeps a state") as caught:
        export.apply(Remembers())
    assert type(caught.value).__name__ == "Unsupported"


def test_a_wrong_framework_is_refused(export):
    with pytest.raises(ValueError, match="'torch' or 'numpy'"):
        export.load(framework="jax")
    with pytest.raises(Exception, match="no NumPy form"):
        export.load(framework="numpy")


def test_calls_from_threads_overlap_and_leave_the_switches(export, monkeypatch):
    net = export.apply(Scorer().eval())
    all_inside = threading.Barrier(4, timeout=20)
    precisions = []
    embed = Scorer.embed

    def waiting(self, x):
        all_inside.wait()
        precisions.append(torch.backends.mkldnn.matmul.fp32_precision)
        return embed(self, x)

    monkeypatch.setattr(Scorer, "embed", waiting)
    with attribute(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (scores(net), torch.is_autocast_enabled("cpu")), range(40)))
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    assert all(torch.equal(found, results[0][0]) and not has_autocast for found, has_autocast in results)
    assert export.calls(net)["fast"] == 40 and "bf16" not in precisions


@pytest.mark.slow
def test_the_user_may_compile_or_export_the_module(export, net):
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    for _ in range(3):
        assert torch.equal(scores(compiled), own_scores(net))
    assert export.calls(net)["fast"] == 0 and export.calls(net)["original"] == 1
