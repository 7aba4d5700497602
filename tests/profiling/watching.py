"""Watches a function in this process, on a clock that moves only when the function spends time."""

import sys
import threading
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from bench_runner.profiling.inside import watcher
from bench_runner.profiling.summary import summarize
from bench_runner.profiling.watched import WatchedProcess


class Stopped(BaseException):
    pass


class _Time:
    now_s = 0.0
    take_sample = None


def spend(milliseconds):
    """Moves the clock, and takes a sample of the caller that stands for that time."""
    _Time.now_s += milliseconds / 1000
    if _Time.take_sample:
        _Time.take_sample({threading.get_ident(): sys._getframe(1)}, milliseconds / 1000)


class _ExactSampler:
    fault = None

    def __init__(self, take_sample):
        self._take_sample = take_sample

    def start(self):
        _Time.take_sample = self._take_sample

    def stop(self):
        _Time.take_sample = None


class Context:
    launched_s = 0.0
    folder = Path(__file__).parent  # It is only read, since no test here starts a loader's worker.

    def __init__(self, seconds=float("inf")):
        self._seconds = seconds
        self._due_s = float("inf")

    def note_call(self):
        self._due_s = min(self._due_s, _Time.now_s + self._seconds)

    def is_due(self):
        return _Time.now_s >= self._due_s

    def stop(self):
        raise Stopped


def watch(script, seconds=float("inf"), **observers):
    """Returns the profile, without layers and findings."""
    _Time.now_s = 0.0
    with mock.patch.object(watcher, "Sampler", _ExactSampler):
        agent = watcher.Watcher(Context(seconds), observers, clock=lambda: _Time.now_s)
    has_finished = True
    try:
        try:
            script()
        except Stopped:
            has_finished = False
        result = agent.finish()
    finally:
        agent.detach()
    return summarize("script", has_finished, {0: WatchedProcess.model_validate(result)})


def phases_ms(profile):
    """The phases that take any time."""
    rounded = {str(phase): round(seconds * 1000, 6) for phase, seconds in profile.step_phases_s.items()}
    return {phase: milliseconds for phase, milliseconds in rounded.items() if milliseconds}


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, milliseconds):
        context.milliseconds = milliseconds
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        spend(context.milliseconds)
        return gradient, None


class Net(nn.Module):
    def __init__(self, forward_ms=10, backward_ms=20):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.forward_ms = forward_ms
        self.backward_ms = backward_ms

    def forward(self, x):
        spend(self.forward_ms)
        return _SlowBackward.apply(self.layer(x), self.backward_ms)


class Items(torch.utils.data.Dataset):
    def __init__(self, count, item_ms=4):
        self.count = count
        self.item_ms = item_ms

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        spend(self.item_ms)
        return torch.ones(2)


class SlowOptimizer(torch.optim.SGD):
    """Takes 3 ms."""

    def step(self, closure=None):
        if closure is not None:
            closure()
        spend(3)
        super().step()


def loader(count, item_ms=4):
    return torch.utils.data.DataLoader(Items(count, item_ms))
