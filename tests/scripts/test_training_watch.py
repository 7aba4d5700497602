"""Which scripts count as training."""

import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.inside.training_watch import TrainingWatch
from bench_runner.scripts.recording.record import ScriptTrains, record_script
from bench_runner.store.store import Store


class Stopped(BaseException):
    pass


def stop():
    raise Stopped


def with_optimizer(net, x):
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), lr=0).step()


def by_hand(net, x):
    for weight, gradient in zip(net.parameters(), torch.autograd.grad(net(x).sum(), net.parameters()), strict=True):
        weight.data -= gradient


def saliency(net, x):
    net(x.requires_grad_()).sum().backward()
    torch.optim.SGD([x], lr=1).step()
    net.load_state_dict(nn.Linear(4, 2).state_dict())
    torch.func.grad(lambda x: net(x).sum())(x)


def accumulating(net, x):
    net.optimizer = torch.optim.SGD(net.parameters(), lr=1)
    net(x).sum().backward()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("step", "is_due", "was_stopped", "trains"),
    [
        (with_optimizer, False, True, True),
        (by_hand, False, True, True),
        (saliency, True, False, False),
        (accumulating, False, False, False),
        (accumulating, True, False, True),
    ],
)
def test_a_script_trains_if_it_updates_weights_that_have_got_gradients(step, is_due, was_stopped, trains):
    context = SimpleNamespace(launched_s=0.0, note_call=lambda: None, is_due=lambda: is_due, stop=stop)
    net = nn.Linear(4, 2)
    watch = TrainingWatch(context)
    steps = 0
    with closing(SimpleNamespace(close=watch.detach)), torch.enable_grad(), suppress(Stopped):
        while steps < 3:
            step(net, torch.ones(3, 4))
            steps += 1
    assert (steps < 3, watch.training_startup_s() is not None) == (was_stopped, trains)


def test_a_script_that_trains_is_stopped_at_its_first_update_and_nothing_is_stored(tmp_path):
    code = (
        "import torch; net = torch.nn.Linear(4, 2)\n"
        "for _ in range(2): net(torch.ones(4)).sum().backward(); net.bias.data -= net.bias.grad\n"
        "raise SystemExit('went on')"
    )
    command = ScriptCommand((sys.executable, "-c", code), tmp_path)
    with pytest.raises(ScriptTrains) as raised:
        record_script(command, Store(tmp_path / "outputs"), None, Listener(), refuses_training=True)
    assert raised.value.startup_s > 0 and not (tmp_path / "outputs" / "modules").exists()
