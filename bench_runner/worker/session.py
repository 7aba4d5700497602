"""The requests that a worker serves: prepare one benchmark, then take samples of it."""

import gc
import importlib
import os
import resource
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from bench_runner.experiment.config import Config
from bench_runner.experiment.tree import Tree
from bench_runner.measure import ranks
from bench_runner.measure.device import Device, open_device
from bench_runner.measure.flops import count_flops
from bench_runner.measure.held_memory import held_bytes
from bench_runner.measure.profiling import profile_steps
from bench_runner.measure.threads import set_threads, wait_until_idle
from bench_runner.models.sources import build_model
from bench_runner.models.valid_chunks import nearby_valid_chunks
from bench_runner.results.files import replacing
from bench_runner.suite import build_benchmark
from bench_runner.suite.benchmark import Benchmark, Preparation
from bench_runner.suite.pipeline import Pipeline
from bench_runner.worker.environment import describe_environment, find_gpus
from bench_runner.worker.frozen_imports import FrozenImports
from bench_runner.worker.trials import Trials

_MOST_SETTLING_STEPS = 40  # enough to halve a loss scale from 2**16 to below fp16's range
_GROWING_STEPS = 3


class Session:
    def __init__(self, open_device: Callable[[str], Device] = open_device) -> None:
        self._open_device = open_device
        self._problem: str | None = None
        self._frozen: FrozenImports | None = None
        self._neighbours = 1

    def freeze_imports(self, top: str) -> None:
        self._frozen = FrozenImports(Path(top))
        sys.meta_path.insert(0, self._frozen)

    def gpus(self) -> dict[str, Any]:
        return find_gpus()

    def describe(self, device: str) -> dict[str, Any]:
        return self._open_device(device).describe() | describe_environment()

    def prepare(
        self, config: Tree, benchmark: str, device: str, cache_dir: str, watches_memory: bool = False
    ) -> dict[str, Any]:
        """Builds the benchmark and takes its first step, which compiles, and is never a sample.

        With `watches_memory`, the next request must be `peak`.
        """
        self._start(config, benchmark, device, cache_dir, watches_memory)
        self._problem = self._benchmark.problem()
        self._benchmark.mode.confirm(self._benchmark.step)
        self._benchmark.after_first_step()
        if self._frozen:
            self._benchmark.facts.setdefault("warnings", []).extend(self._frozen.warnings())
        return {
            "facts": self._benchmark.facts,
            "wrap_s": self._benchmark.wrap_s,
            "first_steps": self._first_seconds,
            "settling_steps": self._benchmark.mode.settling_steps,
        }

    def sample(self, count: int) -> dict[str, Any]:
        """Times `count` steps. Returns their seconds by stage, and how much each counter grew."""
        benchmark, before = self._benchmark, self._benchmark.counters()
        seconds = benchmark.sample(count)
        grown = {name: total - before[name] for name, total in benchmark.counters().items()}
        return {"seconds": seconds, "counters": grown, "progress": benchmark.progress()}

    def settle(self) -> None:
        self._benchmark.settle()

    def parts_alone(self) -> dict[str, float]:
        return self._benchmark.parts_alone()

    def begin_epoch(self, number: int) -> int | None:
        assert isinstance(self._benchmark, Pipeline)
        return self._benchmark.begin_epoch(number)

    def time_with_full_queue(self, step_s: float) -> float | None:
        return self._benchmark.time_with_full_queue(step_s)

    def is_crowded(self) -> bool:
        return self._device.is_crowded()

    def watch_growth(self) -> None:
        self._held = held_bytes()

    def growth(self) -> int:
        """The bytes that each step adds for good, or 0. It takes further steps only if some were added."""
        readings = [self._held, held_bytes()]
        while readings[-1] > readings[-2]:
            if len(readings) == 2 + _GROWING_STEPS:
                return readings[-1] - readings[-2]
            self._benchmark.sample(1)
            readings.append(held_bytes())
        return 0

    def host_ranks(self, count: int) -> int:
        return ranks.host(count)

    def join(self, rank: int, count: int, neighbours: int, meeting: str | list[str | int], device: str) -> None:
        """`neighbours` is the number of ranks on this machine."""
        self._neighbours = neighbours
        ranks.join(rank, count, meeting, self._open_device(device).torch_device)

    def finish(self) -> dict[str, Any]:
        problem = self._problem or self._benchmark.problem()
        self._benchmark.mode.confirm(self._benchmark.step)
        return {"problem": problem, "figures": self._benchmark.figures()}

    def memory(self, config: Tree, benchmark: str, device: str, cache_dir: str) -> dict[str, Any]:
        """`peak`, in a process that does nothing else."""
        # The CPU's profiler sees only this thread, and a loader's workers hold nothing on a GPU.
        config = config | {"data": config["data"] | {"workers": 0} | ({"prefetcher": False} if device == "cpu" else {})}
        self._start(config, benchmark, device, cache_dir, watches_memory=True)
        self.watch_growth()
        return self.peak()

    def peak(self) -> dict[str, Any]:
        """The memory of one step after the first, when optimizer state exists and autotuning is over.

        That ends the watch, so the steps that follow can be timed.
        """
        mode, watch = self._benchmark.mode, self._watch
        with self._watching:
            settling = max(0, mode.settling_steps - len(self._first_seconds))
            self.sample(0 if mode.replays_graphs else settling)
            self._benchmark.release()
            gc.collect()
            watch.begin_step()
            seconds = self.sample(1 + settling if mode.replays_graphs else 1)["seconds"]["step"]
        assert watch.peak_bytes is not None and watch.before_step_bytes is not None
        columns = {
            "peak_memory_bytes": watch.peak_bytes + mode.unseen_bytes,
            "step_memory_bytes": watch.peak_bytes - watch.before_step_bytes,
            "reserved_memory_bytes": watch.reserved_bytes,
            "context_memory_bytes": watch.context_bytes,
        }
        return {"columns": columns, "seconds": seconds}

    def profile(
        self, config: Tree, benchmark: str, device: str, cache_dir: str, steps: int, trace: str
    ) -> dict[str, Any]:
        self.sample(self.prepare(config, benchmark, device, cache_dir)["settling_steps"])
        with replacing(Path(trace)) if ranks.own() == 0 else nullcontext() as temporary:
            return profile_steps(self.sample, steps, self._benchmark.eager_module, self._device, temporary)

    def flops(self, config: Tree, benchmark: str, device: str, cache_dir: str) -> dict[str, Any]:
        self.prepare(config, benchmark, device, cache_dir)
        return count_flops(self._benchmark.full_step)

    def facts(self) -> dict[str, Any]:
        return self._benchmark.facts

    def imports(self, module: str) -> None:
        importlib.import_module(module)

    def rest(self) -> None:
        wait_until_idle()

    def save_artifact(self, stem: str) -> str | None:
        mode = self._benchmark.mode
        if mode.artifact_suffix is None:
            return None
        with replacing(path := Path(stem + mode.artifact_suffix)) as temporary:
            mode.save(temporary)
        return str(path)

    def trial(
        self, config: Tree, benchmark: str, device: str, cache_dir: str, folder: str, name: str, arguments: Tree
    ) -> Any:
        """Runs one of verification's `Trials`."""
        self._device = self._open_device(device)
        return getattr(Trials(partial(self._build, config, benchmark, cache_dir), Path(folder)), name)(**arguments)

    def valid_chunks(self, config: Tree, benchmark: str, device: str, cache_dir: str) -> list[int | str]:
        """Chunk sizes near the experiment's own that the model takes, if it does not take that one."""
        typed, where = Config.model_validate(config), self._open_device(device).torch_device
        os.chdir(typed.workdir or ".")
        model, training = build_model(typed.model), benchmark in ("train", "pipeline")
        model.module.train(training).to(where)
        chunk = model.chunk_or_own(typed.chunk_of(benchmark), training)
        return nearby_valid_chunks(model, chunk, typed.batch_size_of(benchmark), where) if chunk else []

    def resident_peak(self) -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    def _build(self, stored: Tree, benchmark: str, cache_dir: str, verifying: Preparation | None = None) -> Benchmark:
        config = Config.model_validate(stored)
        # The caches start empty, so that the first process of a measurement compiles cold.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache_dir}/inductor"
        os.environ["TRITON_CACHE_DIR"] = f"{cache_dir}/triton"
        os.chdir(config.workdir or ".")
        threads = set_threads(config.threads_of(benchmark), self._neighbours)
        self._benchmark = build_benchmark(benchmark, config, self._device, verifying)
        self._benchmark.facts["threads"] = set_threads(threads)  # The data set's code may have changed them.
        return self._benchmark

    def _start(self, config: Tree, benchmark: str, device: str, cache_dir: str, watches_memory: bool) -> None:
        """Builds the benchmark, and takes steps until they are of the kind to time."""
        self._device = self._open_device(device)
        with ExitStack() as watching:
            if watches_memory:
                self._watch = watching.enter_context(self._device.watch_memory())
            self._build(config, benchmark, cache_dir)
            self._first_seconds: list[float] = self.sample(self._benchmark.mode.first_steps)["seconds"]["step"]
            while not self._benchmark.is_settled() and len(self._first_seconds) < _MOST_SETTLING_STEPS:
                self._first_seconds += self.sample(1)["seconds"]["step"]
            self._watching = watching.pop_all()
