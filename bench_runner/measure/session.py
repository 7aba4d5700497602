"""The requests that a worker serves: prepare one benchmark, then take samples of it."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from bench_runner.backends.artifact_cache import name_for
from bench_runner.benchmarks.benchmark import Benchmark, Setup, WeightLoader
from bench_runner.benchmarks.loader import LoaderBenchmark
from bench_runner.benchmarks.timed_calls import TimedCalls
from bench_runner.config import keys
from bench_runner.config.config import Config
from bench_runner.config.environment import with_variables
from bench_runner.config.registry import BENCHMARKS, REGISTRIES
from bench_runner.config.validation import validate
from bench_runner.core.atomic import replacing
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.devices.affinity import CpuAffinity
from bench_runner.devices.device import Device, open_device
from bench_runner.devices.run_queue import take_timed_blocks
from bench_runner.devices.spec import kind_of
from bench_runner.devices.threads import set_threads, wait_until_idle
from bench_runner.measure.flops import count_flops
from bench_runner.measure.profiling import leaders, profile_steps
from bench_runner.memory import host
from bench_runner.memory.extent import extent_of
from bench_runner.memory.held import held_bytes
from bench_runner.memory.python_use import python_use
from bench_runner.memory.step_peak import WatchedStep, peak_from_outside
from bench_runner.models.imports.source_files import recording_opened_files
from bench_runner.models.module_marks import without_wrappers
from bench_runner.models.sources.build import build_model
from bench_runner.models.state import describe_structure, digests_of_parameters, seed_everything
from bench_runner.models.valid_chunks import nearby_valid_chunks
from bench_runner.portable.fp16 import MOST_SKIPPED_STEPS
from bench_runner.protocol import (
    Accelerators,
    Allocations,
    Build,
    CallsReply,
    CoreLoad,
    Costs,
    Description,
    ExportOrder,
    Extent,
    FinalFigures,
    FirstStepReport,
    ImportedModule,
    LayerSensitivity,
    OutputComparison,
    Peak,
    RecordedEpoch,
    Requests,
    SampleOrder,
    SampleReply,
    SideSummary,
    TimedStretch,
    TimedTurn,
    TrainingOrder,
    Weights,
)
from bench_runner.run.workers.copy_on_write import copy_on_write
from bench_runner.run.workers.environment import describe_environment, find_accelerators
from bench_runner.run.workers.frozen_imports import FrozenImports
from bench_runner.run.workers.imported_code import imported_code
from bench_runner.verify.samples.recording import record_samples
from bench_runner.verify.trials import CheckRequests

_GROWING_STEPS = 3  # further steps that must each add memory, before it counts as a leak


def build_schemas() -> None:
    """Builds the config's pydantic schemas in the fork server, or each worker would build them."""
    Config.model_rebuild()
    for registry in REGISTRIES.values():
        for name in registry.builtin:
            registry.spec(name).model_rebuild()


def _config_of(build: Build) -> Config:
    return validate(with_variables(build["config"]))


class Session(Requests):
    """One worker's state between requests. `Requests` says what each of them does."""

    def __init__(
        self, open_device: Callable[[str], Device] = open_device, report: Callable[[str], None] = lambda text: None
    ) -> None:
        self._open_device = open_device
        self._report = report
        self._is_for_memory = False  # whether this process times nothing
        self._problem: str | None = None
        self._frozen: FrozenImports | None = None
        self._neighbours = 1  # the ranks on this machine
        self._affinity = CpuAffinity()
        self._rank_device: str | None = None
        self._set_up_peak_bytes = 0
        self._without_exchange = ExitStack()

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

    def prepare(self, build: Build, watches_memory: bool = False) -> FirstStepReport:
        self._start(build, watches_memory)
        if self._device.is_asynchronous:
            self._benchmark.facts["has_tf32"] = self._device.has_tf32
        self._problem = self._benchmark.problem()
        self._benchmark.mode.confirm(self._benchmark.brief_step)
        self._benchmark.after_first_step()
        if self._frozen:
            self._benchmark.warnings += self._frozen.warnings()
        if not self._benchmark.config.optimize.is_eager:  # An export needs none of what building its program took.
            self._set_up_peak_bytes = host.restart_peak()
        return {
            **self.described(),
            "wrap_s": self._benchmark.wrap_s,
            "first_steps": self._first_seconds,
            "settling_steps": self._benchmark.mode.spec.settling_steps,
        }

    def sample(self, count: int) -> SampleReply:
        benchmark = self._benchmark
        before = benchmark.counters()
        seconds = benchmark.sample(count)
        grown = {name: total - before[name] for name, total in benchmark.counters().items()}
        return {"seconds": seconds, "counters": grown, "loss": benchmark.recent_loss()}

    def turn(self, counts: list[int], core: int | None) -> TimedTurn:
        self._affinity.move_to(core)
        blocks = take_timed_blocks(
            lambda count: self._benchmark.sample(count)["step"],
            counts,
            self._affinity.count,
            self._device.is_asynchronous,
        )
        return {"stretches": blocks, "core": self._affinity.core}

    def stretch(self, count: int, core: int | None) -> TimedStretch:
        self._affinity.move_to(core)
        self._benchmark.settle()
        return {"seconds": self._benchmark.sample(count), "core": self._affinity.core}

    def time_calls(self, indices: list[int], core: int | None) -> CallsReply:
        benchmark = self._benchmark
        assert isinstance(benchmark, TimedCalls)
        self._affinity.move_to(core)
        before = benchmark.counters()
        blocks = take_timed_blocks(
            lambda index: [benchmark.time_call(index)], indices, self._affinity.count, self._device.is_asynchronous
        )
        grown = {name: total - before[name] for name, total in benchmark.counters().items()}
        return {"stretches": blocks, "core": self._affinity.core, "counters": grown}

    def mind_load(self, load: CoreLoad) -> None:
        self._affinity.load = load

    def settle(self) -> None:
        self._benchmark.settle()

    def exchange_gradients(self, enabled: bool) -> bool:
        self._without_exchange.close()
        no_exchange = self._benchmark.no_exchange
        if no_exchange and not enabled:
            self._without_exchange.enter_context(no_exchange())
        return no_exchange is not None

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
            self._step_times(1)
            readings.append(held_bytes())
        return 0

    def host_ranks(self, count: int) -> int:
        return ranks.host(count)

    def join(self, rank: int, count: int, neighbours: int, meeting: str | list[str | int], device: str) -> None:
        self._neighbours = neighbours
        self._rank_device = device
        ranks.join(rank, count, meeting, self._open_device(device))

    def finish(self) -> FinalFigures:
        problem = self._problem or self._benchmark.problem()
        self._benchmark.mode.confirm(self._benchmark.brief_step)
        return {"problem": problem, "figures": self._benchmark.figures()}

    def memory(self, build: Build) -> Peak:
        # The CPU's profiler sees only this thread, and a loader's workers hold nothing on a GPU.
        plain = build["config"]
        data = plain["data"] | {"workers": 0}
        if not kind_of(build["device"]).is_accelerator:
            data["prefetcher"] = False
        is_outside = validate(plain).optimize.has_own_allocator
        self._is_for_memory = True
        self._start(build | {"config": plain | {"data": data}}, watches_memory=not is_outside)
        self.watch_growth()
        if is_outside:
            return self._peak_from_outside()
        return self.peak()

    def _peak_from_outside(self) -> Peak:
        """Returns the peak by what dropping the benchmark frees, so no step can follow."""
        self._step_times(self._benchmark.mode.spec.settling_steps)

        def drop() -> None:
            del self._benchmark

        figures = self._benchmark.memory_figures()
        saves_allocations = self._benchmark.config.save_allocations
        self._benchmark.release()
        watch = self._device.watch_from_outside(lambda: self._step_times(1), drop)
        return peak_from_outside(watch, self._device.outside_method, figures, saves_allocations)

    def peak(self) -> Peak:
        config = self._benchmark.config
        step = WatchedStep(self._benchmark, self._watch)
        with self._watching:
            seconds = step.take(self._step_times, steps_so_far=len(self._first_seconds))
            host.lift_cap()  # Reading the profile is not the model's doing.
        self._cap_by_default()
        columns, allocations = step.describe()
        peak = Peak(columns=columns, seconds=seconds)
        if config.is_memory_probe and keys.runs_code(config.plain()):
            self._watch_users_code(allocations)
        if config.save_allocations:
            peak["allocations"] = allocations
        return peak

    def _step_times(self, count: int) -> list[float]:
        return self._benchmark.sample_briefly(count)

    def _watch_users_code(self, allocations: Allocations) -> None:
        """Adds what no allocation of one step shows: Python's own memory, and a leak. It takes further steps."""
        self.watch_growth()
        used = python_use(lambda: self._step_times(1), sees_calls=self._benchmark.config.optimize.is_eager)
        allocations["python_bytes"], allocations["uses_numpy"] = used
        allocations["leaks"] = ranks.count() == 1 and bool(self.growth())

    def profile(self, build: Build, steps: int, trace: str) -> Figures:
        self.sample(self.prepare(build)["settling_steps"])
        with replacing(Path(trace)) if ranks.rank() == 0 else nullcontext() as temporary:
            return leaders(profile_steps(self.sample, steps, self._benchmark.eager_module, self._device, temporary))

    def costs(self, steps: int) -> Costs:
        return profile_steps(self.sample, steps, without_wrappers(self._benchmark.eager_module), self._device, None)

    def flops(self) -> Figures:
        return count_flops(self._benchmark.full_step)

    def described(self) -> Description:
        benchmark = self._benchmark
        return {"facts": benchmark.facts, "work_sizes": benchmark.work_sizes, "warnings": benchmark.warnings}

    def imports(self, module: str) -> None:
        importlib.import_module(module)

    def rest(self) -> None:
        wait_until_idle()

    def save_artifact(self, stem: str) -> str | None:
        suffix = self._benchmark.mode.spec.artifact_suffix
        if suffix is None:
            return None
        path = Path(stem + suffix)
        with replacing(path) as temporary:
            self._benchmark.programs[-1].save(temporary)
        return str(path)

    def reference(self, build: Build, folder: str, is_rounded: bool = False) -> None:
        self._trials(build, folder).reference(is_rounded)

    def record_samples(self, build: Build, order: SampleOrder) -> list[RecordedEpoch]:
        self._open(build)
        benchmark = self._build(build)
        assert isinstance(benchmark, LoaderBenchmark)
        return record_samples(benchmark, order)

    def weights(self, build: Build) -> Weights:
        config = _config_of(build)
        os.chdir(config.workdir or ".")
        seed_everything(config.seed)
        model = build_model(config.model)
        return {"facts": model.facts, "digests": digests_of_parameters(model.module)}

    def check(self, build: Build, folder: str, jitter_share: float = 0.0, seed: int = 0) -> OutputComparison:
        return self._trials(build, folder).check(jitter_share, seed)

    def reference_layers(self, build: Build, folder: str) -> None:
        self._trials(build, folder).reference_layers()

    def layer_errors(self, build: Build, folder: str) -> list[dict[str, float]]:
        return self._trials(build, folder).layer_errors()

    def train(self, build: Build, folder: str, order: TrainingOrder) -> dict[str, Any]:
        return asdict(self._trials(build, folder).train(order, self._report))

    def check_variant(self, build: Build, folder: str, shares_weights: bool) -> OutputComparison:
        return self._trials(build, folder).check_variant(shares_weights)

    def layer_sensitivity(
        self, build: Build, folder: str, tolerance: float, may_amplify: bool, may_change: bool = True
    ) -> LayerSensitivity:
        return self._trials(build, folder).layer_sensitivity(tolerance, may_amplify, may_change)

    def write_export_side(self, build: Build, folder: str, order: ExportOrder) -> SideSummary:
        from bench_runner.exporting.writer import write_side

        self._open(build)
        return write_side(partial(self._build, build, is_for_export=True), Path(folder), order)

    def valid_chunks(self, build: Build) -> list[int | str]:
        config = _config_of(build)
        benchmark = build["benchmark"]
        where = self._open(build).torch_device
        os.chdir(config.workdir or ".")
        model = build_model(config.model)
        training = config.suite[benchmark].is_training
        model.module.train(training).to(where)
        chunk = model.chunk_or_default(config.chunk_of(benchmark), training)
        if not chunk:
            return []
        return nearby_valid_chunks(model, chunk, config.batch_size_of(benchmark), where)

    def extent(self, build: Build) -> Extent:
        config = _config_of(build)
        os.chdir(config.workdir or ".")
        seed_everything(config.seed)
        with recording_opened_files() as files:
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

    def _build(self, build: Build, verifying: WeightLoader | None = None, is_for_export: bool = False) -> Benchmark:
        """Sets the process up for the benchmark, with its caches, threads and memory limit, and builds it."""
        config = _config_of(build)
        name = build["benchmark"]
        cache_dir = build["cache_dir"]
        # The caches start empty, so that the first process of a measurement compiles cold.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache_dir}/inductor"
        os.environ["TRITON_CACHE_DIR"] = f"{cache_dir}/triton"
        os.chdir(config.workdir or ".")
        threads = set_threads(config.threads_of(name), self._neighbours)
        limit = config.memory_limit
        is_on_host = not self._device.is_asynchronous
        if limit and is_on_host:
            host.cap_loosely(limit, threads)
        elif limit:
            self._device.limit_memory(limit)
        setup = Setup(
            name,
            config,
            self._device,
            verifying=verifying,
            samples=build.get("samples"),
            cache_dir=Path(cache_dir),
            exports_dir=Path(build["exports_dir"]) if "exports_dir" in build else None,
            is_for_export=is_for_export,
            keeps_dropout=build.get("trial") in ("dropout", "curves"),
            updates_weights=build.get("trial") == "curves",
            is_brief=self._is_for_memory,
            report=self._report,
        )
        if "export" in build:
            from bench_runner.exporting.benchmark import open_side

            self._benchmark = open_side(setup, build["export"])
        else:
            self._benchmark = BENCHMARKS.implementation(name)(setup)
        self._benchmark.facts["threads"] = set_threads(threads)  # The data set's code may have changed them.
        self._cap_by_default()
        if limit and is_on_host and self._is_for_memory and config.optimize.is_eager:
            host.cap_tightly(limit - held_bytes(), threads)
        return self._benchmark

    def _cap_by_default(self) -> None:
        """Caps the process at the memory that the host has room for.

        Mapped files and a GPU's driver would count against the cap. The fork server's guard covers those cases.
        """
        if not (self._device.is_asynchronous or self._benchmark.options.reads_data):
            host.cap_at_room(self._benchmark.facts["threads"])

    def _start(self, build: Build, watches_memory: bool) -> None:
        """Builds the benchmark, and takes steps until they are of the kind to time."""
        self._open(build)
        with ExitStack() as watching:
            if watches_memory:
                self._watch = watching.enter_context(self._device.watch_memory())
            threads = self._build(build).facts["threads"]
            if watches_memory:
                self._benchmark.aim_at_peak()
            if self._benchmark.config.optimize.is_eager:  # A compiler's processes would inherit the one core.
                self._affinity.pin_if_short_of_cores(threads)
            self._first_seconds: list[float] = self._step_times(self._benchmark.mode.spec.first_steps)
            while not self._benchmark.is_settled() and len(self._first_seconds) < MOST_SKIPPED_STEPS:
                self._first_seconds += self._step_times(1)
            self._affinity.pin_if_short_of_cores(threads)
            self._watching = watching.pop_all()
