"""Our reading of a step against other ways of timing it, in turns."""

import os
import statistics
import time
from pathlib import Path

import pytest
import torch
from torch.utils.benchmark import Timer

from bench_runner.benchmarks.benchmark import build_benchmark
from bench_runner.core import units
from bench_runner.devices.device import open_device
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from bench_runner.timing.telemetry import Telemetry
from tests.harness import config_of, known
from tests.known_models import Sleeps

pytestmark = pytest.mark.benchmark


def bare_loop(module, x, count):
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        module(x)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def torch_timer(module, x, count):
    return Timer("module(x)", globals={"module": module, "x": x}).timeit(count).mean


def compare(row, what, readers, rounds):
    """The first reader is ours, and the second the one that the target is set against."""
    names = list(readers)
    harness, reference = names[:2]
    readings = []
    with torch.no_grad():
        for number in range(rounds):
            order = names[::-1] if number % 2 else names
            readings.append({name: readers[name]() for name in order})
    step_s = statistics.median(reading[reference] for reading in readings)
    errors = {
        name: statistics.median(reading[harness] / reading[name] for reading in readings) - 1 for name in names[1:]
    }
    measured = ", ".join(f"{error:+.2%} on {name}" for name, error in errors.items())
    is_met = abs(errors[reference]) <= max(0.01, 1e-6 / step_s)
    row(f"Our reading of {what} {units.seconds(step_s)}", measured, "1% or 1 µs", is_met)


@pytest.mark.parametrize(("seconds", "count", "rounds"), [(47e-6, 1000, 20), (1e-3, 50, 20), (0.02, 5, 10), (1, 1, 3)])
def test_a_worker_that_spins(row, pool, seconds, count, rounds):
    """The whole path: a forked worker that has measured its memory, with telemetry on."""
    config = config_of(*known("Sleeps", seconds=seconds), "threads=1")
    module = Sleeps(seconds)
    x = torch.ones(1, 4)
    context = RunContext(pool, "cpu", Path(os.devnull), Deadline(None))
    with WorkerFactory(config, "inference", context) as factory, factory.worker("reading") as worker:
        worker.call(Requests.prepare, factory.build, watches_memory=True)
        worker.call(Requests.peak)

        def in_worker():
            with Telemetry(None).measuring(worker.pids):
                return statistics.median(worker.call(Requests.sample, count=count)["seconds"]["step"])

        readers = {
            "a bare loop": lambda: bare_loop(module, x, count),
            "torch's Timer": lambda: torch_timer(module, x, count),
        }
        compare(row, "a spin of", {"ours": in_worker} | readers, rounds)


@pytest.mark.parametrize(("size", "count", "rounds"), [(256, 40, 400), (1024, 5, 300), (4096, 1, 200)])
def test_real_work(row, size, count, rounds):
    """On the very same tensors, since two processes' layouts in memory differ by more than the target."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    config = config_of(*known("linear", f"[batch,{size}]", size=size), "batch_size=16")
    with torch.enable_grad():
        benchmark = build_benchmark("inference", config, open_device("cpu"))
    module = benchmark.eager_module
    (x,) = benchmark.inputs
    readers = {
        "ours": lambda: statistics.median(benchmark.sample(count)["step"]),
        "a bare loop": lambda: bare_loop(module, x, count),
        "torch's Timer": lambda: torch_timer(module, x, count),
    }
    compare(row, "a matrix product of", readers, rounds)
    torch.set_num_threads(threads)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
def test_on_a_gpu(row):
    """Events leave out the launch and the wait, which are some microseconds, so the step is a long one."""
    do_bench = pytest.importorskip("triton.testing").do_bench
    config = config_of(*known("linear", "[batch,8192]", size=8192), "batch_size=8192")
    with torch.enable_grad():
        benchmark = build_benchmark("inference", config, open_device("cuda:0"))

    def events():
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        benchmark.step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    readers = {
        "ours": lambda: benchmark.sample(1)["step"][0],
        "CUDA events": events,
        "do_bench": lambda: do_bench(benchmark.step, return_mode="median") / 1000,
    }
    compare(row, "a GPU's matrix product of", readers, 20)
