"""Runs a loop with and without the watcher, in two processes that take turns on one core. Prints each turn's time.

Both are forked from this one, so that they have the same memory layout. Each is frozen during the other's turn, with
its sampler. The first step lies outside the turns, as start-up. Every other step lies inside, inspected or not.
"""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from bench_runner.portable.allocator import keep_freed_memory

STEPS_IN_A_TURN = 40  # A frozen sampler wakes with each turn, so shorter turns would count its cost twice.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)
        self.activation = nn.ReLU()

    def forward(self, x):
        return x + self.activation(self.norm(self.linear(x)))


def convolutions(size):
    layers = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(size)]
    net = nn.Sequential(*layers).eval()
    images = torch.randn(4, 16, 64, 64)
    while True:
        with torch.no_grad():
            net(images)
        yield


def small_layers(size):
    net = nn.Sequential(*[Block() for _ in range(size * 40)]).eval()
    batch = torch.randn(8, 16)
    while True:
        with torch.no_grad():
            net(batch)
        yield


def training(size):
    net = nn.Sequential(*[nn.Linear(256, 256) for _ in range(size)])
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
    loss = nn.MSELoss()
    items = torch.utils.data.TensorDataset(torch.randn(8192, 256), torch.randn(8192, 256))
    while True:
        for inputs, targets in torch.utils.data.DataLoader(items, batch_size=128):
            inputs = inputs.to("cpu")
            targets = targets.to("cpu")
            optimizer.zero_grad()
            loss(net(inputs), targets).backward()
            optimizer.step()
            yield


class Context:
    launched_s = time.monotonic()

    def __init__(self, folder):
        self.folder = folder

    def note_call(self):
        pass

    def is_due(self):
        return False


def size_for_10_ms(loop):
    """The hardest case of the target is its shortest step."""
    for size in range(1, 200):
        steps = loop(size)
        times_s = [seconds_of(steps, 1) for _ in range(4)]
        # A noisy moment must not make a size look slow enough.
        if min(times_s) >= 0.010 and min(seconds_of(steps, 1) for _ in range(60)) >= 0.010:
            return size
    raise AssertionError("No size takes 10 ms.")


def seconds_of(steps, count):
    start_s = time.perf_counter()
    for _ in range(count):
        next(steps)
    return time.perf_counter() - start_s


def take_turns(loop, size, turns, file, is_watched):
    if is_watched:
        from bench_runner.profiling.agent import ProfileAgent

        ProfileAgent(Context(file.parent))
    torch.manual_seed(0)
    steps = loop(size)
    next(steps)
    times_s = []
    for _ in range(turns):
        os.kill(os.getpid(), signal.SIGSTOP)
        times_s.append(seconds_of(steps, STEPS_IN_A_TURN))
    file.write_text(json.dumps(times_s))


def main(name, seconds):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    keep_freed_memory()  # Otherwise the heap's layout decides which side faults its pages in again in each step.
    loop = globals()[name]
    size = size_for_10_ms(loop)
    turns = int(seconds / 0.011 / STEPS_IN_A_TURN)
    with tempfile.TemporaryDirectory() as folder:
        files = {side: Path(folder, side) for side in ("plain", "watched")}
        children = []
        for side, file in files.items():
            child = os.fork()
            if not child:
                take_turns(loop, size, turns, file, is_watched=side == "watched")
                os._exit(0)
            os.waitpid(child, os.WUNTRACED)
            children.append(child)
        for _ in range(turns):
            children.reverse()
            for child in children:
                os.kill(child, signal.SIGCONT)
                os.waitpid(child, os.WUNTRACED)
        print(json.dumps({side: json.loads(file.read_text()) for side, file in files.items()}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
