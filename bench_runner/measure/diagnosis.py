"""Finds out, with further workers, why a benchmark's first step raised."""

from contextlib import suppress

from bench_runner.config.baseline import without_step_settings
from bench_runner.config.config import Config
from bench_runner.config.setting import Setting
from bench_runner.config.variants import as_typed, step_settings
from bench_runner.models.spec import UsersModel
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Cause, Status

_SMALL_BATCH = 4


def diagnose(factory: WorkerFactory, failure: WorkerFailed) -> tuple[Status, str]:
    """Returns the row's status and error. The precision or mode is to blame only if the model runs without them."""
    config = factory.config
    if failure.cause in (Cause.MACHINE, Cause.PLUGIN):
        return Status.ERROR, str(failure)
    if failure.cause == Cause.PERHAPS_OOM:
        smaller = _smaller_batch_that_runs(factory)
        if smaller:
            return Status.OOM, f"{failure} It runs with batch_size={smaller}."

    eager = without_step_settings(config.with_setting(Setting(cudnn_benchmark=config.cudnn_benchmark)))
    steps = step_settings(config.plain())
    if steps or not config.setting.is_out_of_the_box:
        eager_failure = _failure_of(factory, eager, "fp32 eager")
        if eager_failure is None:
            setting = Setting(precision=config.precision, optimize=config.optimize).label()
            named = f"{setting} {as_typed(steps)}".strip()
            return Status.UNSUPPORTED, f"The model runs in eager fp32, but not with {named}: {failure}"
        if eager_failure.status == Status.ERROR:  # It tells of the model itself, with no setting in the way.
            failure = eager_failure

    hint = ""
    if failure.cause == Cause.PERHAPS_SIZE:
        hint = _valid_sizes_hint(factory, eager)
    hint = hint or synthetic_inputs_hint(config)
    if not hint:
        return Status.ERROR, str(failure)
    return Status.ERROR, f"{str(failure).removesuffix('.')}.{hint}"


def synthetic_inputs_hint(config: Config) -> str:
    """Returns sentences to append to an error, if the values of integer or boolean inputs were guessed."""
    if not isinstance(config.model, UsersModel) or config.model.makes_own_input:
        return ""
    guesses = []
    for place, spec in enumerate(config.model.inputs, 1):
        if spec.dtype == "float" or spec.fill is not None:
            continue
        name = spec.name or f"input {place}"
        if spec.dtype == "bool":
            guesses.append(f"{name} is true everywhere")
        else:
            guesses.append(f"{name} is drawn from {spec.low or 0} to {(spec.high or 0) - 1}")
    if not guesses:
        return ""
    advice = "If the model cannot take that, give them low or fill in model.input, or give model.example."
    return f" The inputs are made up: {', and '.join(guesses)}. {advice}"


def _smaller_batch_that_runs(factory: WorkerFactory) -> int | None:
    """Returns half of the batch size, if the first step runs with it."""
    batch_size = factory.config.batch_size_of(factory.benchmark)
    if batch_size <= factory.ranks:
        return None
    smaller = max(1, batch_size // factory.ranks // 2) * factory.ranks
    config = factory.config.with_options(factory.benchmark, batch_size=smaller)
    if _failure_of(factory, config, "a smaller batch"):
        return None
    return smaller


def _valid_sizes_hint(factory: WorkerFactory, eager: Config) -> str:
    """Returns sentences to append to an error, if the model runs with another batch or chunk size.

    The batch goes first: a norm over one value is cured by a larger chunk too, but the chunk is not at fault.
    """
    batch_size = eager.batch_size_of(factory.benchmark)
    larger = eager.with_options(factory.benchmark, batch_size=2 * batch_size)
    if batch_size <= _SMALL_BATCH * factory.ranks and not _failure_of(factory, larger, "a larger batch"):
        return f" The batch is too small for this model. It runs with batch_size={2 * batch_size}."
    with suppress(WorkerFailed), factory.worker("trying other chunk sizes") as worker:
        sizes = worker.call(Requests.valid_chunks, factory.build)
        if sizes:
            return f" The model does not take this chunk size. It takes {' and '.join(map(str, sizes))}."
    return ""


def _failure_of(factory: WorkerFactory, config: Config, purpose: str) -> WorkerFailed | None:
    """Runs another config for as many steps as the failed one's `prepare` takes. Returns how it fails, if it does."""
    further_steps = factory.config.optimize.first_steps - 1
    try:
        with WorkerFactory(config, factory.benchmark, factory.context) as control, control.worker(purpose) as worker:
            worker.call(Requests.prepare, control.build)
            if further_steps:
                worker.call(Requests.sample, count=further_steps)
    except WorkerFailed as failure:
        return failure
    return None
