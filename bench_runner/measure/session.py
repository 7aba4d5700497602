"""The requests that a worker serves: prepare one benchmark, then take samples of it."""

import gc
import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from bench_runner.backends.artifact_cache import name_for
from bench_runner.benchmarks.benchmark import Benchmark, Preparation, Setup, build_benchmark
from bench_runner.config import keys
from bench_runner.config.config import Config
from bench_runner.config.environment import with_variables
from bench_runner.config.registry import REGISTRIES
from bench_runner.config.validation import validate
from bench_runner.core.atomic import replacing
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.devices.affinity import CpuAffinity
from bench_runner.devices.device import Device, MemoryWatch, open_device
from bench_runner.devices.run_queue import take_stretches
from bench_runner.devices.spec import kind_of
from bench_runner.devices.threads import set_threads, wait_until_idle
from bench_runner.measure.flops import count_flops
from bench_runner.measure.profiling import leaders, profile_steps
from bench_runner.memory import host
from bench_runner.memory.breakdown import breakdown_columns
from bench_runner.memory.extent import extent_of
from bench_runner.memory.held import held_bytes
from bench_runner.memory.owners import Owners
from bench_runner.memory.python_use import python_use
from bench_runner.memory.recording import allocations_of
from bench_runner.models.module_marks import as_written, marked_modules
from bench_runner.models.source_files import noting_files
from bench_runner.models.sources.build import build_model
from bench_runner.models.state import describe_structure, digests_of_parameters, seed_everything
from bench_runner.models.valid_chunks import nearby_valid_chunks
from bench_runner.protocol import (
    Accelerators,
    Allocations,
    Build,
    CoreLoad,
    Costs,
    Description,
    Extent,
    FinalFigures,
    Handed,
    HandOver,
    ImportedModule,
    LayerSensitivity,
    OutputComparison,
    Peak,
    Prepared,
    Requests,
    SampleReply,
    TimedTurn,
    Weights,
)
from bench_runner.run.workers.copy_on_write import copy_on_write
from bench_runner.run.workers.environment import describe_environment, find_accelerators
from bench_runner.run.workers.frozen_imports import FrozenImports
from bench_runner.run.workers.imported_code import imported_code
from bench_runner.verify.trials import CheckRequests

_MOST_SETTLING_STEPS = 40  # enough to halve a loss scale from 2**16 to below fp16's range
_GROWING_STEPS = 3


def build_schemas() -> None:
    """For the fork server, or each worker would build them."""
    Config.model_rebuild()
    for registry in REGISTRIES.values():
        for name in registry.own:
            registry.spec(name).model_rebuild()


def _config_of(build: Build) -> Config:
    return validate(with_variables(build["config"]))


def _memory_columns(watch: MemoryWatch, method: str) -> Figures:
    peak, before = watch.peak_bytes, watch.before_step_bytes
    return {
        "peak_memory_bytes": peak,
        "step_memory_bytes": None if peak is None or before is None else peak - before,
        "reserved_memory_bytes": watch.reserved_bytes,
        "context_memory_bytes": watch.context_bytes,
        "memory_method": None if peak is None else method,
    }


class Session(Requests):
    def __init__(
        self, open_device: Callable[[str], Device] = open_device, report: Callable[[str], None] = lambda text: None
    ) -> None:
        self._open_device, self._report = open_device, report
        self._is_for_memory = False  # whether this process times nothing
        self._problem: str | None = None
        self._frozen: FrozenImports | None = None
        self._neighbours, self._seats = 1, CpuAffinity()
        self._rank_device: str | None = None
        self._set_up_peak_bytes = 0

    def freeze_imports(self, top: str) -> None:
        self._frozen = FrozenImports(Path(top))
        sys.meta_path.insert(0, self._frozen)

    def import_first(self, folders: list[str]) -> None:
        sys.path[:0] = folders

    def keep_writes_within(self, top: str) -> None:
        copy_on_write(Path(top))

    def imported_code(self, checkout: str | None) -> list[ImportedModule]:
        return imported_code(None if checkout is None else Path(checkout))

    def accelerators(self) -> Accelerators:
        return find_accelerators()

    def describe(self, device: str) -> Figures:
        return self._open_device(device).describe() | describe_environment()

    def prepare(self, build: Build, watches_memory: bool = False) -> Prepared:
        self._start(build, watches_memory)
        if self._device.is_asynchronous:
            self._benchmark.facts["has_tf32"] = self._device.has_tf32
        self._problem = self._benchmark.problem()
        self._benchmark.mode.confirm(self._benchmark.step)
        self._benchmark.after_first_step()
        self._benchmark.warnings += self._frozen.warnings() if self._frozen else ()
        if not self._benchmark.config.optimize.is_eager:  # An export needs none of what building its program took.
            self._set_up_peak_bytes = host.restart_peak()
        return {
            **self.described(),
            "wrap_s": self._benchmark.wrap_s,
            "first_steps": self._first_seconds,
            "settling_steps": self._benchmark.mode.spec.settling_steps,
        }

    def sample(self, count: int) -> SampleReply:
        benchmark, before = self._benchmark, self._benchmark.counters()
        seconds = benchmark.sample(count)
        grown = {name: total - before[name] for name, total in benchmark.counters().items()}
        return {"seconds": seconds, "counters": grown, "loss": benchmark.recent_loss()}

    def turn(self, counts: list[int], core: int | None) -> TimedTurn:
        self._seats.move_to(core)
        stretches = take_stretches(
            lambda count: self._benchmark.sample(count)["step"], counts, self._seats.count, self._device.is_asynchronous
        )
        return {"stretches": stretches, "core": self._seats.core}

    def mind_load(self, load: CoreLoad) -> None:
        self._seats.load = load

    def settle(self) -> None:
        self._benchmark.settle()

    def parts_alone(self) -> dict[str, float]:
        return self._benchmark.parts_alone()

    def begin_epoch(self, number: int) -> int | None:
        return self._benchmark.begin_epoch(number)

    def time_with_full_queue(self, step_s: float) -> float | None:
        return self._benchmark.time_with_full_queue(step_s)

    def is_crowded(self) -> bool:
        return self._device.is_crowded()

    def watch_growth(self) -> None:
        self._held = held_bytes()

    def growth(self) -> int:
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
        self._neighbours, self._rank_device = neighbours, device
        ranks.join(rank, count, meeting, self._open_device(device))

    def finish(self) -> FinalFigures:
        problem = self._problem or self._benchmark.problem()
        self._benchmark.mode.confirm(self._benchmark.step)
        return {"problem": problem, "figures": self._benchmark.figures()}

    def memory(self, build: Build) -> Peak:
        # The CPU's profiler sees only this thread, and a loader's workers hold nothing on a GPU.
        plain, on_cpu = build["config"], not kind_of(build["device"]).is_accelerator
        data = plain["data"] | {"workers": 0} | ({"prefetcher": False} if on_cpu else {})
        is_outside, self._is_for_memory = validate(plain).optimize.has_own_allocator, True
        self._start(build | {"config": plain | {"data": data}}, watches_memory=not is_outside)
        self.watch_growth()
        return self._peak_from_outside() if is_outside else self.peak()

    def _peak_from_outside(self) -> Peak:
        """It goes by what dropping the benchmark frees, so no step can follow."""
        self.sample(self._benchmark.mode.spec.settling_steps)

        def drop() -> None:
            del self._benchmark

        figures, saves = self._benchmark.memory_figures(), self._benchmark.config.save_allocations
        self._benchmark.release()
        watch = self._device.watch_from_outside(lambda: self.sample(1), drop)
        peak = Peak(columns=_memory_columns(watch, self._device.outside_method) | figures, seconds=[])
        if watch.peak_bytes is None:
            return peak
        peak["columns"]["memory_parts"] = {"runtime": watch.peak_bytes}
        whole = Allocations(held={"runtime": watch.peak_bytes}, blocks=[], calls=[])
        return peak | {"allocations": whole} if saves else peak

    def peak(self) -> Peak:
        benchmark, watch, device = self._benchmark, self._watch, self._device.torch_device
        mode = benchmark.mode
        with self._watching:
            settling = max(0, mode.spec.settling_steps - len(self._first_seconds))
            self.sample(0 if mode.replays_graphs else settling)
            benchmark.release()
            gc.collect()
            owners = Owners(benchmark.given_tensors, device)
            before = owners.blocks()
            with marked_modules(benchmark.eager_module), owners.marking_gradients():
                watch.begin_step()
                seconds = self.sample(1 + settling if mode.replays_graphs else 1)["seconds"]["step"]
            host.lift_cap()  # Reading the profile is not the model's doing.
        self._cap_by_default(benchmark.config, benchmark.name)
        columns = _memory_columns(watch, "allocator") | benchmark.memory_figures()
        columns["peak_memory_bytes"] += mode.unseen_bytes
        columns["unseen_memory_bytes"] = mode.unseen_bytes or None
        weight_bytes = benchmark.facts.get("model_bytes", 0) - mode.unseen_bytes
        allocations = allocations_of(watch, device, before, owners.blocks(), weight_bytes)
        allocations["held"]["weights"] += mode.unseen_bytes
        watch.events = ()
        columns |= breakdown_columns(allocations, columns["peak_memory_bytes"], benchmark.eager_module)
        peak = Peak(columns=columns, seconds=seconds)
        if benchmark.config.is_memory_probe and keys.runs_code(benchmark.config.plain()):
            self._watch_users_code(allocations)
        return peak | {"allocations": allocations} if benchmark.config.save_allocations else peak

    def _watch_users_code(self, allocations: Allocations) -> None:
        """For what no allocation of one step shows. It takes a further step."""
        self.watch_growth()
        used = python_use(lambda: self.sample(1), sees_calls=self._benchmark.config.optimize.is_eager)
        allocations["python_bytes"], allocations["uses_numpy"] = used
        allocations["leaks"] = ranks.count() == 1 and bool(self.growth())

    def profile(self, build: Build, steps: int, trace: str) -> Figures:
        self.sample(self.prepare(build)["settling_steps"])
        with replacing(Path(trace)) if ranks.own() == 0 else nullcontext() as temporary:
            return leaders(profile_steps(self.sample, steps, self._benchmark.eager_module, self._device, temporary))

    def costs(self, steps: int) -> Costs:
        return profile_steps(self.sample, steps, as_written(self._benchmark.eager_module), self._device, None)

    def flops(self, build: Build) -> Figures:
        self.prepare(build)
        return count_flops(self._benchmark.full_step)

    def described(self) -> Description:
        benchmark = self._benchmark
        return {"facts": benchmark.facts, "workload": benchmark.workload, "warnings": benchmark.warnings}

    def imports(self, module: str) -> None:
        importlib.import_module(module)

    def rest(self) -> None:
        wait_until_idle()

    def save_artifact(self, stem: str) -> str | None:
        mode = self._benchmark.mode
        if mode.spec.artifact_suffix is None:
            return None
        with replacing(path := Path(stem + mode.spec.artifact_suffix)) as temporary:
            mode.save(temporary)
        return str(path)

    def reference(self, build: Build, folder: str, is_rounded: bool = False) -> None:
        self._trials(build, folder).reference(is_rounded)

    def weights(self, build: Build) -> Weights:
        config = _config_of(build)
        os.chdir(config.workdir or ".")
        seed_everything(config.seed)
        model = build_model(config.model)
        return {"facts": model.facts | {"own_step": model.step}, "digests": digests_of_parameters(model.module)}

    def check(self, build: Build, folder: str, jitter_share: float = 0.0, seed: int = 0) -> OutputComparison:
        return self._trials(build, folder).check(jitter_share, seed)

    def check_variant(self, build: Build, folder: str, shares_weights: bool) -> OutputComparison:
        return self._trials(build, folder).check_variant(shares_weights)

    def survey(
        self, build: Build, folder: str, tolerance: float, may_amplify: bool, may_change: bool = True
    ) -> LayerSensitivity:
        return self._trials(build, folder).survey(tolerance, may_amplify, may_change)

    def hand_over(self, build: Build, folder: str, order: HandOver) -> Handed:
        from bench_runner.exporting.writer import FolderWriter

        writer = FolderWriter(order)
        trials = CheckRequests(partial(self._build, build, on_program=writer.add_program), Path(folder))
        self._open(build)
        return writer.finish(trials.with_shared_weights(writer.add_module, order))

    def valid_chunks(self, build: Build) -> list[int | str]:
        config, benchmark, where = _config_of(build), build["benchmark"], self._open(build).torch_device
        os.chdir(config.workdir or ".")
        model, training = build_model(config.model), config.suite[benchmark].is_training
        model.module.train(training).to(where)
        chunk = model.chunk_or_own(config.chunk_of(benchmark), training)
        return nearby_valid_chunks(model, chunk, config.batch_size_of(benchmark), where) if chunk else []

    def extent(self, build: Build) -> Extent:
        config = _config_of(build)
        os.chdir(config.workdir or ".")
        seed_everything(config.seed)
        with noting_files() as files:
            model = build_model(config.model)
        return extent_of(config, build["benchmark"], model, name_for(describe_structure(model.module), files))

    def host_memory(self) -> Figures:
        return host.host_columns(self._benchmark.options.reads_data, self._set_up_peak_bytes)

    def _open(self, build: Build) -> Device:
        self._device = self._open_device(self._rank_device or build["device"])
        return self._device

    def _trials(self, build: Build, folder: str) -> CheckRequests:
        self._open(build)
        return CheckRequests(partial(self._build, build), Path(folder), build.get("trial", "usual"))

    def _build(self, build: Build, verifying: Preparation | None = None, **more: Any) -> Benchmark:
        config, benchmark, cache_dir = _config_of(build), build["benchmark"], build["cache_dir"]
        # The caches start empty, so that the first process of a measurement compiles cold.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache_dir}/inductor"
        os.environ["TRITON_CACHE_DIR"] = f"{cache_dir}/triton"
        os.chdir(config.workdir or ".")
        threads = set_threads(config.threads_of(benchmark), self._neighbours)
        limit, is_on_host = config.memory_limit, not self._device.is_asynchronous
        if limit and is_on_host:
            host.cap_loosely(limit, threads)
        elif limit:
            self._device.limit_memory(limit)
        more |= {"samples": build.get("samples"), "cache_dir": Path(cache_dir)}
        more |= {
            "keeps_dropout": build.get("trial") == "dropout",
            "is_brief": self._is_for_memory,
            "report": self._report,
        }
        more |= {"exports_dir": Path(build["exports_dir"])} if "exports_dir" in build else {}
        if "export" in build:
            from bench_runner.exporting.benchmark import open_side

            self._benchmark = open_side(Setup(benchmark, config, self._device, verifying, **more), build["export"])
        else:
            self._benchmark = build_benchmark(benchmark, config, self._device, verifying, **more)
        self._benchmark.facts["threads"] = set_threads(threads)  # The data set's code may have changed them.
        self._cap_by_default(config, benchmark)
        if limit and is_on_host and self._is_for_memory and config.optimize.is_eager:
            host.cap_tightly(limit - held_bytes(), threads)
        return self._benchmark

    def _cap_by_default(self, config: Config, benchmark: str) -> None:
        """Mapped files and a GPU's driver would count against it. The fork server's guard covers those cases."""
        if not (self._device.is_asynchronous or config.suite[benchmark].reads_data):
            host.cap_at_room(self._benchmark.facts["threads"])

    def _start(self, build: Build, watches_memory: bool) -> None:
        """Builds the benchmark, and takes steps until they are of the kind to time."""
        self._open(build)
        with ExitStack() as watching:
            if watches_memory:
                self._watch = watching.enter_context(self._device.watch_memory())
            threads = self._build(build).facts["threads"]
            if self._benchmark.config.optimize.is_eager:  # A compiler's processes would inherit the one core.
                self._seats.hold_if_short(threads)
            self._first_seconds: list[float] = self.sample(self._benchmark.mode.spec.first_steps)["seconds"]["step"]
            while not self._benchmark.is_settled() and len(self._first_seconds) < _MOST_SETTLING_STEPS:
                self._first_seconds += self.sample(1)["seconds"]["step"]
            self._seats.hold_if_short(threads)
            self._watching = watching.pop_all()
