"""Predicts whether experiments fit in memory, from small probes that are stored like any other experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from bench_runner.backends.spec import EagerSpec, Usage
from bench_runner.config.chunk import Chunk
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.planning.model_sources import source_warnings
from bench_runner.config.planning.planner import Planner
from bench_runner.config.variants import step_settings, typed
from bench_runner.core.errors import UsageError
from bench_runner.core.memory_parts import Part
from bench_runner.devices.spec import CPU, DeviceKind, kind_of
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Fits
from bench_runner.memory.prediction import Predictor, Sides
from bench_runner.memory.stored_probes import StoredProbes
from bench_runner.run.free_gpus import avoiding_busy_gpus
from bench_runner.run.incremental import growing
from bench_runner.run.launcher import JobCommand
from bench_runner.run.listener import Listener
from bench_runner.run.local import machine
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.sweep import Outcome, new_sweep, submit_as_job
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep

_NOT_ON_A_CPU = (
    "the workspaces of cuDNN and cuBLAS, in whose place it has the CPU's",
    "CUDA's own kernels for dropout and RNNs, which keep other tensors. Attention counts as fused",
    "the optimizer's updates of all weights at once",
    "the allocator's rounding and cache, and the CUDA context",
)
_ROOM_FOR_A_GPU = 1.5  # Its fused kernels may keep fewer activations.


@dataclass(frozen=True)
class Fit:
    """The answer for one benchmark of one experiment, as `fit --format json` gives it."""

    signature: str
    model: str
    benchmark: str
    setting: str
    device: str
    batch_size: int
    chunk_size: str | None = None
    predicted_bytes: int | None = None
    low_bytes: int | None = None
    high_bytes: int | None = None
    parts: dict[Part, int] = field(default_factory=dict)
    track_bytes: int | None = None  # on the host
    process_bytes: int | None = None  # what a probe's process held on the host beside its tensors
    limit_bytes: int | None = None
    needed_low_bytes: int | None = None  # the range that is set against the limit
    needed_high_bytes: int | None = None
    fits: Fits | None = None
    largest_batch: int | None = None
    largest_chunk: str | None = None  # for the smallest batch, if no batch fits
    is_estimate: bool = False
    leaves_out: Sequence[str] = ()
    probes: Sequence[dict[str, int | str | None]] = ()
    doubt: str | None = None  # why it is never a yes
    warnings: Sequence[str] = ()
    error: str | None = None  # why there is no prediction


def plan_fit(composer: Composer, overrides: Sequence[str]) -> Plan:
    plan = Planner(composer, overrides, multirun=True).plan()
    if plan.config.dry_run:
        raise UsageError("fit runs only small probes, and has no dry run.")
    if not all(map(_benchmarks_of, plan.experiments)):
        raise UsageError("fit takes suite=inference, train, track or generate.")
    return plan


def fit_here(
    store: Store, experiments: Sequence[Experiment], limit: int | None, command: str, listener: Listener
) -> list[Fit]:
    check_and_fetch(store, experiments)
    with new_sweep(store, [], experiments[0].config.name, command) as sweep:
        return fit_in(store, sweep, experiments, limit, listener)


def submit_fit(
    store: Store, plan: Plan, command: str, listener: Listener, job_for: Callable[[Sweep, list[Experiment]], JobCommand]
) -> Outcome:
    check_and_fetch(store, plan.experiments)
    return submit_as_job(store, plan.experiments, command, listener, job_for)


def fit_in(
    store: Store,
    sweep: Sweep,
    experiments: Sequence[Experiment],
    limit: int | None,
    listener: Listener,
    granted: DeviceKind | None = None,
) -> list[Fit]:
    with machine(experiments, granted, checks_devices=False) as devices:
        here = [_on_this_machine(one.config, devices) for one in experiments]
        with (
            avoiding_busy_gpus(devices, here, listener.note) as devices,
            growing(store, sweep, devices, listener) as run,
        ):
            probes = StoredProbes(store, run, devices)
            return [
                _fit(experiment, config, benchmark, limit, probes)
                for experiment, config in zip(experiments, here, strict=True)
                for benchmark in _benchmarks_of(experiment)
            ]


def _benchmarks_of(experiment: Experiment) -> list[str]:
    return [name for name, options in experiment.config.suite.items() if options.is_tunable]


def _on_this_machine(config: Config, devices: Devices) -> Config:
    """The CPU stands in for a GPU that is not here."""
    if config.device == "auto" or not kind_of(config.device).is_accelerator or devices.gpu_kind:
        devices.for_ranks(config.device, config.world_size)
        return config
    changes = {"device": CPU.name, "precision": config.precision.model_copy(update={"tf32": None})}
    if config.optimize.refusal(Usage(CPU, False, 1, config.precision)):
        changes["optimize"] = EagerSpec(channels_last=config.optimize.channels_last)
    return config.model_copy(update=changes)


def _fit(experiment: Experiment, config: Config, benchmark: str, limit: int | None, probes: StoredProbes) -> Fit:
    asked, steps = experiment.config, step_settings(experiment.plain)
    own = typed({key.rpartition(".")[2]: x for key, x in steps.items() if key.startswith(f"suite.{benchmark}.")})
    setting = f"{asked.setting.label(with_keys=False)} {own}".strip()
    device = probes.devices.resolve(config.device_of(benchmark))
    fit = Fit(experiment.signature, asked.model.shown_name, benchmark, setting, device, config.batch_size_of(benchmark))
    if asked.device_of(benchmark) != config.device_of(benchmark):
        left_out = [*_NOT_ON_A_CPU, *[f"optimize={asked.optimize.mode}"] * (asked.optimize != config.optimize)]
        fit = replace(fit, device=asked.device, is_estimate=True, leaves_out=left_out)
    counts_process = limit is not None  # --max-memory is the size of a card or a container.
    limit = limit or config.memory_limit
    fit = replace(fit, limit_bytes=limit, fits="unsure" if limit else None)
    fit = replace(fit, warnings=list(source_warnings(experiment.plain)))
    try:
        predictor = probes.predictor(config, benchmark)
        predictor.fuses_attention = fit.is_estimate
        chunk = config.chunk_of(benchmark)
        fit = replace(fit, chunk_size=str(chunk.spelling) if chunk else _spelt(predictor.sides))
        fit = _predicted(fit, predictor, counts_process)
    except WorkerFailed as failure:
        return replace(fit, error=f"A probe gave {failure.status}: {failure}")
    sizes = [{"batch_size": batch, "chunk_size": _spelt(sides)} for batch, sides in predictor.probed]
    return replace(fit, probes=sizes, track_bytes=predictor.track_bytes or None, process_bytes=predictor.process_bytes)


def _predicted(fit: Fit, predictor: Predictor, counts_process: bool) -> Fit:
    found = predictor.at(fit.batch_size)
    overhead = predictor.overhead(kind_of(fit.device), counts_process)
    low, high = overhead.needed(found)
    fit = replace(fit, predicted_bytes=found.bytes, low_bytes=found.low_bytes, high_bytes=found.high_bytes)
    fit = replace(fit, parts=found.parts, needed_low_bytes=low, needed_high_bytes=high, doubt=found.doubt)
    if not (limit := fit.limit_bytes):
        return fit

    def surely_fits(prediction: Prediction) -> bool:
        return overhead.fits(prediction, limit) == "yes"

    fits = overhead.fits(found, limit)
    if fit.is_estimate:  # which is never a yes, and a no only by what a GPU holds too
        surely_held = sum(size for part, size in found.parts.items() if part not in ("workspace", "runtime", "other"))
        fits = "no" if min(low, surely_held) > _ROOM_FOR_A_GPU * limit else "unsure"
    batch = predictor.largest_batch(surely_fits)
    chunk = None if batch else _spelt(predictor.largest_chunk(surely_fits))
    return replace(fit, fits=fits, largest_batch=batch or 0, largest_chunk=chunk)


def _spelt(sides: Sides | None) -> str | None:
    return str(Chunk(sides=sides).spelling) if sides else None
