"""Which calls `intercept` sees, and that torch's own tools do not see it."""

import copy
import inspect
import pickle
import threading
import traceback

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench_runner.portable.outermost import inner_calls, intercept

pytestmark = pytest.mark.quick
X = torch.ones(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.rest = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x, offset: int = 1):
        return self.rest(self.first(x)) + offset

    def embed(self, x):
        return self.rest(x) + self.first(x)

    def generate(self, x):
        return self(self(x))

    def encode(self, texts):
        return [self.forward(X) for _ in texts]

    def load_first(self, weight):
        self.first.weight.data.copy_(weight)


@pytest.fixture
def seen():
    calls = []

    def handle(call):
        calls.append(f"{type(call.module).__name__}.{call.method}")
        return call.proceed()

    undo = intercept(handle)
    yield calls
    undo()


@pytest.mark.parametrize(
    ("use", "calls"),
    [
        (lambda net: net(x=X, offset=2), ["Net.forward"]),
        (lambda net: net.forward(X), ["Net.forward"]),
        (lambda net: net.embed(X), ["Net.embed"]),
        (lambda net: net.generate(X), ["Net.generate"]),
        (lambda net: net.encode(["a", "b"]), ["Net.forward"] * 2),
        (lambda net: net.load_first(torch.eye(4)), []),
        (lambda net: net.rest.forward(X), ["Sequential.forward"]),
        (lambda net: copy.deepcopy(net).embed(X), ["Net.embed"]),
        (lambda net: pickle.loads(pickle.dumps(net)).forward(X), ["Net.forward"]),
        (lambda net: torch.jit.script(net)(X), ["RecursiveScriptModule.forward"]),
        (lambda net: torch.jit.script(net).forward(X), ["RecursiveScriptModule.forward"]),
        (lambda net: torch.jit.trace(net, X, check_trace=False).forward(X), ["TopLevelTracedModule.forward"]),
        (lambda net: torch.fx.symbolic_trace(net)(X), ["Net.forward"]),
        (lambda net: checkpoint(net, X, use_reentrant=False).sum().backward(), ["Net.forward"]),
    ],
)
def test_only_the_outermost_call_is_seen(seen, use, calls):
    use(Net())
    assert seen == calls


def test_a_layers_hooks_still_run(seen):
    net = Net()
    net.rest.register_forward_hook(lambda module, args, output: output * 0)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: seen.append("hook")):
        assert (net(X) == 1).all()
    assert seen == ["Net.forward"] + ["hook"] * 5
    assert (net(X) == 1).all()


def test_a_kept_forward_is_seen_in_another_thread(seen):
    net = Net()
    forward = net.forward
    net(X)
    thread = threading.Thread(target=forward, args=(X,))
    thread.start()
    thread.join()
    assert seen == ["Net.forward"] * 2


def test_a_layers_forward_is_hooked_again_once_it_is_called_directly(seen):
    net = Net()
    net(X)
    net.rest.forward(X)
    seen.clear()
    net.rest.forward(X)
    assert seen == ["Sequential.forward"]


def test_handlers_nest_and_each_may_look_inside(seen):
    inner = []

    def handle(call):
        inner.append(call.method)
        if call.method != "forward":
            return call.look_inside()
        return call.proceed() * 0

    undo = intercept(handle)
    try:
        result = Net().generate(X)
        with inner_calls():
            Net()(X)
    finally:
        undo()
    assert (seen, inner) == (["Net.generate"], ["generate", "forward", "forward"])
    assert not result.any()


def test_undoing_restores_torch_and_the_classes():
    def attributes():
        return [torch.compile, dict(vars(Net)), dict(vars(nn.Linear)), vars(nn.Module)["__call__"]]

    before = attributes()
    undo = intercept(lambda call: call.proceed())
    Net().embed(X)
    undo()
    assert attributes() == before


def test_a_program_sees_its_own_signature_traceback_and_pickle(seen):
    class Local(Net):
        def forward(self, x, offset=1):
            return super().forward(x, offset)

    net = Local()
    assert inspect.getfullargspec(net.forward).args == ["self", "x", "offset"]
    names = net.forward.__code__.co_varnames
    assert names[:3] == ("self", "x", "offset")
    function = net.forward.__func__
    assert function is Local.forward
    with pytest.raises(RuntimeError) as raised:
        net.forward(torch.ones(3))
    frames = [frame.name for frame in traceback.extract_tb(raised.tb) if "/torch/" not in frame.filename]
    assert frames[1:] == ["forward", "forward"]
    net.kept = net.forward
    pickled = cloudpickle.dumps(net)
    assert b"bench_runner" not in pickled
    assert torch.equal(pickle.loads(pickled).kept(X), net(X))
