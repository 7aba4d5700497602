"""Predicts whether experiments fit in memory, from small probes that are stored like any other experiment."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from bench_runner.backends.spec import EagerSpec, Usage
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.planning.model_sources import source_warnings
from bench_runner.config.planning.planner import Planner
from bench_runner.config.planning.recorded_calls import has_recorded_calls
from bench_runner.config.variants import as_typed, step_settings
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.memory_parts import Part
from bench_runner.devices.processor import computes_in_bf16
from bench_runner.devices.spec import CPU, DeviceKind, kind_of
from bench_runner.memory.chunk_ladders import Sides
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Fits
from bench_runner.memory.prediction import Predictor
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.memory.suggestions import Suggestion, suggest
from bench_runner.run.command import submit_command
from bench_runner.run.command_job import CommandJob, JobRequest
from bench_runner.run.free_gpus import avoiding_busy_gpus
from bench_runner.run.incremental import incremental_sweep
from bench_runner.run.listener import Listener
from bench_runner.run.local import machine
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.sweep import Outcome, device_kind_for, new_sweep
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.planning import ScriptPlanner
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep

_NOT_ON_A_CPU = (
    "the workspaces of cuDNN and cuBLAS, in whose place it has the CPU's",
    "CUDA's own kernels for dropout and RNNs, which keep other tensors. Attention counts as fused",
    "the optimizer's updates of all weights at once",
    "the allocator's rounding and cache, and the CUDA context",
)
_ROOM_FOR_A_GPU = 1.5  # Its fused kernels may keep fewer activations.
_PARTS_THAT_A_GPU_MAY_LACK = ("workspace", "runtime", "other")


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
    would_fit: Sequence[Suggestion] = ()  # the mixes that make a training batch fit, the cheapest first
    smallest: Suggestion | None = None  # the mix with the smallest peak, if none would fit
    not_tried: Sequence[str] = ()  # why a setting is in no mix
    is_estimate: bool = False  # whether the CPU stood in for a GPU
    leaves_out: Sequence[str] = ()  # what such an estimate misses
    probes: Sequence[dict[str, int | str | None]] = ()
    doubt: str | None = None  # why the answer is never yes
    warnings: Sequence[str] = ()
    error: str | None = None  # why there is no prediction


def plan_fit(composer: Composer, overrides: Sequence[str]) -> Plan:
    """Returns the experiments of a `fit` command. Raises UsageError for those that it cannot predict."""
    return _checked(Planner(composer, overrides, multirun=True).plan())


def plan_script_fit(
    composer: Composer, overrides: Sequence[str], command: ScriptCommand, seconds: float | None, listener: Listener
) -> Plan:
    """Records a script, and returns the experiments of each of its modules, on its largest call."""
    planner = ScriptPlanner(composer, overrides, multirun=True, inference_suite="inference", check=_checked)
    return planner.record_and_plan(command, seconds, listener)


def _checked(plan: Plan) -> Plan:
    if any(options.generates and options.replays_calls for options in plan.config.suite.values()):
        if has_recorded_calls(plan.config):
            raise UsageError(
                "fit predicts larger sizes from small ones, and a script's calls of generate keep their own. "
                "A sweep of the script measures their peak. For other sizes, give fit model=hf model.name=NAME "
                "suite=generate with batch_size and chunk_size."
            )
        raise UsageError("fit predicts from prompts of one size. Add suite.generate.decoding=fixed.")
    if plan.config.dry_run:
        raise UsageError("fit runs only small probes, and has no dry run.")
    if any(options.replays_calls for each in plan.experiments for options in each.config.suite.values()):
        raise UsageError(
            "fit predicts larger sizes from small ones, and a replay's calls keep their own. Run suite=replay, which "
            "measures its largest call, or give fit suite=inference with that call's batch_size and chunk_size."
        )
    if not all(map(_benchmarks_of, plan.experiments)):
        raise UsageError("fit takes suite=inference, train, track or generate.")
    return plan


def fit_here(store: Store, plan: Plan, max_memory_bytes: int | None, command: str, listener: Listener) -> list[Fit]:
    """Predicts each benchmark of each experiment. The probes go into a new sweep."""
    check_and_fetch(store, plan.experiments)
    with new_sweep(store, [], plan.config.name, command) as sweep:
        return _fit_all(store, sweep, plan.experiments, max_memory_bytes, listener)


def submit_fit(
    store: Store,
    plan: Plan,
    max_memory_bytes: int | None,
    command: str,
    listener: Listener,
    output_format: str = "table",
) -> Outcome:
    """Submits a job that calls `fit_in_job`."""

    def request_for(experiments: list[Experiment]) -> JobRequest:
        arguments = {
            "experiments": [asdict(experiment) for experiment in experiments],
            "max_memory_bytes": max_memory_bytes,
            "output_format": output_format,
        }
        return JobRequest("fit", arguments)

    check_and_fetch(store, plan.experiments)
    return submit_command(store, plan.experiments, command, listener, request_for)


def fit_in_job(job: CommandJob, listener: Listener) -> list[Fit]:
    """Predicts on a job's node, and stores the predictions as the job's result."""
    arguments = job.request.arguments
    experiments = [Experiment(**experiment) for experiment in arguments["experiments"]]
    granted_kind = device_kind_for(experiments[0].config)
    fits = _fit_all(
        job.store, job.sweep, experiments, arguments["max_memory_bytes"], listener, granted_kind=granted_kind
    )
    job.save_result([asdict(fit) for fit in fits])
    return fits


def _fit_all(
    store: Store,
    sweep: Sweep,
    experiments: Sequence[Experiment],
    max_memory_bytes: int | None,
    listener: Listener,
    granted_kind: DeviceKind | None = None,
) -> list[Fit]:
    with machine(experiments, granted_kind, checks_devices=False) as all_devices:
        configs = [_on_this_machine(experiment.config, all_devices) for experiment in experiments]
        with (
            avoiding_busy_gpus(all_devices, configs, listener.note) as devices,
            incremental_sweep(store, sweep, devices, listener) as incremental,
        ):
            cache = ProbeCache(store, incremental, devices)
            fits = []
            for experiment, config in zip(experiments, configs, strict=True):
                for benchmark in _benchmarks_of(experiment):
                    fit = _unanswered(experiment, config, benchmark, max_memory_bytes, devices)
                    device = {"device": fit.device} if fit.is_estimate else devices.describe(fit.device)
                    # --max-memory is the size of a card or a container, and memory_limit is for tensors.
                    fits.append(_answered(fit, config, cache, device, counts_process=max_memory_bytes is not None))
            return fits


def _benchmarks_of(experiment: Experiment) -> list[str]:
    return [name for name, options in experiment.config.suite.items() if options.is_tunable]


def _on_this_machine(config: Config, devices: Devices) -> Config:
    """Returns the config to probe, in which the CPU stands in for a GPU that is not here."""
    if config.device == "auto" or not kind_of(config.device).is_accelerator or devices.gpu_kind:
        devices.for_ranks(config.device, config.world_size)  # which raises if there are too few
        return config
    changes = {"device": CPU.name, "precision": config.precision.model_copy(update={"tf32": None})}
    if config.optimize.refusal(Usage(CPU, is_training=False, precision=config.precision)):
        changes["optimize"] = EagerSpec(channels_last=config.optimize.channels_last)
    return _in_fast_halves(config.model_copy(update=changes))


def _in_fast_halves(config: Config) -> Config:
    """Returns the config with autocast to bf16 in place of fp16, which takes as many bytes and a CPU far less time."""
    if config.precision.autocast != "fp16" or not computes_in_bf16():
        return config
    return config.model_copy(update={"precision": config.precision.model_copy(update={"autocast": "bf16"})})


def _unanswered(
    experiment: Experiment, probed: Config, benchmark: str, max_memory_bytes: int | None, devices: Devices
) -> Fit:
    """Returns what is known before any probe. `probed` is the experiment's config as it runs on this machine."""
    config = experiment.config
    prefix = f"suite.{benchmark}."
    steps = {
        key.removeprefix(prefix): value
        for key, value in step_settings(experiment.plain).items()
        if key.startswith(prefix)
    }
    limit_bytes = max_memory_bytes or config.memory_limit
    fit = Fit(
        signature=experiment.signature,
        model=config.model.shown_name,
        benchmark=benchmark,
        setting=f"{config.setting.label(with_keys=False)} {as_typed(steps)}".strip(),
        device=devices.resolve(probed.device_of(benchmark)),
        batch_size=probed.batch_size_of(benchmark),
        limit_bytes=limit_bytes,
        fits="unsure" if limit_bytes else None,
        warnings=list(source_warnings(experiment.plain)),
    )
    if config.device_of(benchmark) == probed.device_of(benchmark):
        return fit
    leaves_out = list(_NOT_ON_A_CPU)
    if config.optimize != probed.optimize:
        leaves_out.append(f"optimize={config.optimize.mode}")
    return replace(fit, device=config.device, is_estimate=True, leaves_out=leaves_out)


def _answered(fit: Fit, config: Config, cache: ProbeCache, device: Figures, counts_process: bool) -> Fit:
    """Runs the probes, and returns the fit with its prediction, or with the error of a probe."""
    try:
        predictor = cache.predictor(config, fit.benchmark)
        predictor.fuses_attention = fit.is_estimate
        chunk = config.chunk_of(fit.benchmark)
        chunk_size = _spelling(predictor.sides)
        if chunk:
            chunk_size = str(chunk.spelling)
        fit = replace(fit, chunk_size=chunk_size)
        fit = _with_prediction(fit, predictor, counts_process)
    except WorkerFailed as failure:
        return replace(fit, error=f"A probe gave {failure.status}: {failure}")
    fit = replace(
        fit,
        probes=[{"batch_size": batch, "chunk_size": _spelling(sides)} for batch, sides in predictor.probed],
        track_bytes=predictor.track_bytes or None,
        process_bytes=predictor.process_bytes,
    )
    limit_bytes = fit.limit_bytes
    is_training = isinstance(config.suite[fit.benchmark], TrainSpec)
    if not (is_training and limit_bytes and (fit.needed_low_bytes or 0) > limit_bytes):
        return fit

    def judge(predictor: Predictor, prediction: Prediction) -> Fits:
        return predictor.overhead(kind_of(fit.device), counts_process).fits(prediction, limit_bytes)

    def predictor_for(mix: Config) -> Predictor:
        return predictor.like(_in_fast_halves(mix) if fit.is_estimate else mix)

    check = partial(cache.check, fit.benchmark)
    would_fit, smallest, notes = suggest(config, fit.benchmark, device, predictor_for, judge, check)
    if fit.is_estimate:
        would_fit = [replace(suggestion, fits="unsure") for suggestion in would_fit]
        smallest = smallest and replace(smallest, fits="unsure")
    return replace(fit, would_fit=would_fit, smallest=smallest, not_tried=notes)


def _with_prediction(fit: Fit, predictor: Predictor, counts_process: bool) -> Fit:
    prediction = predictor.at(fit.batch_size)
    overhead = predictor.overhead(kind_of(fit.device), counts_process)
    needed_low_bytes, needed_high_bytes = overhead.needed(prediction)
    fit = replace(
        fit,
        predicted_bytes=prediction.bytes,
        low_bytes=prediction.low_bytes,
        high_bytes=prediction.high_bytes,
        parts=prediction.parts,
        needed_low_bytes=needed_low_bytes,
        needed_high_bytes=needed_high_bytes,
        doubt=prediction.doubt,
    )
    limit_bytes = fit.limit_bytes
    if not limit_bytes:
        return fit

    def surely_fits(other: Prediction) -> bool:
        return overhead.fits(other, limit_bytes) == "yes"

    fits = overhead.fits(prediction, limit_bytes)
    if fit.is_estimate:  # An estimate is never a yes, and a no only by what a GPU holds too.
        surely_held = sum(size for part, size in prediction.parts.items() if part not in _PARTS_THAT_A_GPU_MAY_LACK)
        fits = "no" if min(needed_low_bytes, surely_held) > _ROOM_FOR_A_GPU * limit_bytes else "unsure"
    largest_batch = predictor.largest_batch(surely_fits)
    if largest_batch:
        return replace(fit, fits=fits, largest_batch=largest_batch)
    return replace(fit, fits=fits, largest_batch=0, largest_chunk=_spelling(predictor.largest_chunk(surely_fits)))


def _spelling(sides: Sides | None) -> str | None:
    if not sides:
        return None
    return str(Chunk(sides=sides).spelling)
