"""Finds out, with further workers, why a benchmark's first step raised."""

import re
from contextlib import suppress

from bench_runner.config.baseline import without_step_settings
from bench_runner.config.config import Config
from bench_runner.config.setting import Setting
from bench_runner.config.variants import step_settings, typed
from bench_runner.models.spec import UsersModel
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Cause, Status

_ABOUT_SIZE = re.compile(
    r"^(Runtime|Value|Einops|Index)Error.*(size|shape|dimension|divisible|length|padding|height|width)|^AssertionError",
    re.IGNORECASE,
)
_SMALL_BATCH = 4


def diagnose(subject: WorkerFactory, raised: WorkerFailed) -> tuple[Status, str]:
    """The precision or mode is to blame only if the model runs without them."""
    config, batch_size = subject.config, subject.config.batch_size_of(subject.benchmark)
    error = str(raised)
    if raised.cause in (Cause.MACHINE, Cause.PLUGIN):
        return Status.ERROR, error
    if raised.cause == Cause.PERHAPS_OOM and batch_size > subject.ranks:
        smaller = max(1, batch_size // subject.ranks // 2) * subject.ranks
        if not _failure_of(subject, config.with_options(subject.benchmark, batch_size=smaller), "a smaller batch"):
            return Status.OOM, f"{error} It runs with batch_size={smaller}."
    eager = config.with_setting(Setting(cudnn_benchmark=config.cudnn_benchmark))
    eager, steps = without_step_settings(eager), step_settings(config.plain())
    if steps or not config.setting.is_out_of_the_box:
        if not (failure := _failure_of(subject, eager, "fp32 eager")):
            setting = Setting(precision=config.precision, optimize=config.optimize).label()
            named = f"{setting} {typed(steps)}".strip()
            return Status.UNSUPPORTED, f"The model runs in eager fp32, but not with {named}: {error}"
        error = str(failure) if failure.status == Status.ERROR else error
    sizes = _name_valid_sizes(subject, eager) if _ABOUT_SIZE.search(error) else ""
    hint = sizes or made_up_inputs_hint(config)
    return Status.ERROR, error.removesuffix(".") + "." + hint if hint else error


def made_up_inputs_hint(config: Config) -> str:
    specs = config.model.inputs if isinstance(config.model, UsersModel) and not config.model.makes_own_input else []
    guesses = [
        f"{spec.name or f'input {place}'} is "
        + ("true everywhere" if spec.dtype == "bool" else f"drawn from {spec.low or 0} to {(spec.high or 0) - 1}")
        for place, spec in enumerate(specs, 1)
        if spec.dtype != "float" and spec.fill is None
    ]
    advice = "If the model cannot take that, give them low or fill in model.input, or give model.example."
    return f" The inputs are made up: {', and '.join(guesses)}. {advice}" if guesses else ""


def _failure_of(subject: WorkerFactory, config: Config, purpose: str) -> WorkerFailed | None:
    try:
        with WorkerFactory(config, subject.benchmark, subject.site) as control, control.worker(purpose) as worker:
            worker.call(Requests.prepare, control.build)
            if further := subject.config.optimize.first_steps - 1:  # since its own `prepare` got that far
                worker.call(Requests.sample, count=further)
    except WorkerFailed as failure:
        return failure
    return None


def _name_valid_sizes(subject: WorkerFactory, eager: Config) -> str:
    """The batch goes first: a norm over one value is cured by a larger chunk too, but the chunk is not at fault."""
    batch_size = eager.batch_size_of(subject.benchmark)
    larger = eager.with_options(subject.benchmark, batch_size=2 * batch_size)
    if batch_size <= _SMALL_BATCH * subject.ranks and not _failure_of(subject, larger, "a larger batch"):
        return f" The batch is too small for this model. It runs with batch_size={2 * batch_size}."
    with suppress(WorkerFailed), subject.worker("trying other chunk sizes") as worker:
        if sizes := worker.call(Requests.valid_chunks, subject.build):
            return f" The model does not take this chunk size. It takes {' and '.join(map(str, sizes))}."
    return ""
