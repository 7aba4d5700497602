"""Models whose right answer is known. Tests name them as `known("Sleeps")`."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return x * self.weight


def wait(seconds):
    """Spins, since a sleep overshoots by whatever the scheduler adds."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


class Sleeps(Scales):
    def __init__(self, seconds=0.02):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        wait(self.seconds)
        return super().forward(x)


class Allocates(Scales):
    """Holds `mib` MiB for each item of the batch, during the forward pass."""

    def __init__(self, mib=64):
        super().__init__()
        self.mib = mib

    def forward(self, x):
        scratch = torch.empty(len(x) * self.mib * 2**20, dtype=torch.uint8, device=x.device)
        del scratch
        return super().forward(x)


class Misbehaves(Scales):
    """Does `how` at one batch size, or at all of them. It behaves once the file `unless` exists."""

    def __init__(self, how, at_batch=None, unless=None, from_call=1):
        super().__init__()
        self.how = how
        self.at_batch = at_batch
        self.unless = unless
        self.from_call = from_call
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        spared = self.at_batch not in (None, len(x)) or (self.unless and Path(self.unless).exists())
        if not spared and self.calls >= self.from_call:
            x = getattr(self, self.how)(x)
        return super().forward(x)

    def oom(self, x):
        return torch.empty(2**60, dtype=torch.uint8)

    def shape_error(self, x):
        return x @ torch.ones(997, 3)

    def own_error(self, x):
        print(f"about to fail at batch {len(x)}")
        raise (ValueError, KeyError, OSError)[len(x) % 3](f"bug number {len(x)}")

    def babble(self, x):
        print("first words")
        for _ in range(40):
            print("a" * 2**20)
        for _ in range(200):
            if os.fstat(1).st_size <= 16 * 2**20:
                raise ValueError("it was cut meanwhile, and these are its last words")
            time.sleep(0.05)
        return x

    def sigkill(self, x):
        os.kill(os.getpid(), signal.SIGKILL)

    def sigsegv(self, x):
        os.kill(os.getpid(), signal.SIGSEGV)

    def hard_exit(self, x):
        os._exit(7)

    def soft_exit(self, x):
        sys.exit(0)

    def kill_server(self, x):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    def poison(self, x):
        return x * float("nan")

    def fp32_only(self, x):
        if x.dtype != torch.float32:
            raise RuntimeError(f"not implemented for {x.dtype}")
        return x

    def hang(self, x):
        """Starts a child, and a grandchild that leaves its session and its parent, and writes down all three."""
        child = subprocess.Popen(["sleep", "600"])
        daemon = subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
        Path("pids.tmp").write_text(f"{os.getpid()} {child.pid} {int(daemon)}")
        Path("pids.tmp").rename("pids")
        time.sleep(600)

    def fork_and_die(self, x):
        if os.fork() == 0:
            time.sleep(600)
        self.sigkill(x)


class Spies(Scales):
    """Writes down how it is called."""

    def forward(self, x):
        y = x @ x.transpose(-1, -2)
        state = [os.getpid(), self.training, torch.is_grad_enabled(), y.dtype, float(x.sum()), torch.get_num_threads()]
        with Path("calls").open("a") as file:
            print(*state, file=file)
        return super().forward(y)


class RaisesOnSignal(Scales):
    """As a DataLoader does."""

    def __init__(self):
        super().__init__()
        signal.signal(signal.SIGCHLD, self.complain)

    def complain(self, *_):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Bus error")


class SeesTheProfiler(Scales):
    def forward(self, x):
        with Path("calls").open("a") as file:
            print(torch.autograd._profiler_enabled(), file=file)
        return super().forward(x)


class BreaksGraph(Scales):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return super().forward(x)


def small_convnet(width=8, depth=1, classes=4):
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    for _ in range(depth - 1):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def linear(size=1024):
    return nn.Linear(size, size, bias=False)


class WrongWhenOptimized(Scales):
    """Its traced or compiled path is off by half. `size` scales all of its outputs."""

    def __init__(self, size=1.0, seconds=0.0, tracing_s=0.0):
        super().__init__()
        self.size = size
        self.seconds = seconds
        self.tracing_s = tracing_s

    def forward(self, x):
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            if self.tracing_s:
                wait(self.tracing_s)
            return super().forward(x) * self.size * 1.5
        wait(self.seconds)
        return super().forward(x) * self.size


class SlowInFp32(Scales):
    """Takes `seconds`, and `each` more for every item, times `factor` in fp32. Holds `mib` MiB an item in fp32."""

    def __init__(self, seconds=0.001, each=0.0, factor=3.0, mib=0, fits_up_to_mib=2**30):
        super().__init__()
        self.seconds = seconds
        self.each = each
        self.factor = factor
        self.mib = mib
        self.most = fits_up_to_mib

    def forward(self, x):
        if len(x) * self.mib * x.element_size() / 4 > self.most:
            raise torch.OutOfMemoryError("out of memory")
        torch.empty(len(x) * self.mib * 2**18, dtype=x.dtype)
        wait((self.seconds + self.each * len(x)) * (self.factor if x.dtype == torch.float32 else 1))
        return super().forward(x)


class DriftsInFp16(torch.nn.Linear):
    """Is fastest under fp16's autocast, where its output halves from the 100th call on."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0

    def forward(self, x):
        output = super().forward(x)
        wait({torch.float32: 0.03, torch.bfloat16: 0.02, torch.float16: 0.01}[output.dtype])
        self.calls += 1
        if output.dtype == torch.float16 and self.calls >= 100:
            return output / 2
        return output


class Unseeded(Scales):
    def __init__(self):
        super().__init__()
        self.weight.data = torch.tensor(float(os.getpid() % 97 + 1))


class BakesInItsInput(Scales):
    def forward(self, x):
        return super().forward(x) + x.sum().item()


class WrongGradient(Scales):
    def forward(self, x):
        y = super().forward(x)
        return y if x.dtype == torch.float32 else 3 * y - 2 * y.detach()


class NeedsTheDeviceAlone(SlowInFp32):
    def __init__(self):
        super().__init__()
        self.lock = Path("device.lock").open("w")  # noqa: SIM115
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise RuntimeError("CUDA error: all CUDA-capable devices are busy or unavailable") from None


class Recompiles(Scales):
    """Compiled code depends on a text that changes with every call from `from_call` on."""

    def __init__(self, from_call):
        super().__init__()
        self.from_call = from_call
        self.calls = 0
        self.tag = ""

    @torch.compiler.disable
    def count(self):
        self.calls += 1
        self.tag = "x" * max(0, self.calls - self.from_call + 1)

    def forward(self, x):
        self.count()
        return x.view(len(x), -1) if len(self.tag) < 99 else x


def with_dropout():
    return nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 4))
