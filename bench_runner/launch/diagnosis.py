"""Finds out, with further workers, why a benchmark's first step raised."""

import re
from contextlib import suppress

from bench_runner.experiment.config import Optimize, Precision
from bench_runner.experiment.labels import setting_label
from bench_runner.launch.subject import Subject
from bench_runner.launch.workers import WorkerFailed
from bench_runner.status import Status

_ABOUT_SIZE = re.compile(
    r"^(Runtime|Value|Einops|Index)Error.*(size|shape|dimension|divisible|length|padding|height|width)|^AssertionError",
    re.IGNORECASE,
)


def diagnose(subject: Subject, error: str) -> tuple[Status, str]:
    """The precision or mode is to blame only if the model runs without them."""
    config = subject.config
    plain = config.model_copy(update={"precision": Precision(), "optimize": Optimize()})
    if plain != config:
        try:
            with Subject(plain, subject.benchmark, subject.site) as control, control.worker("fp32 eager") as worker:
                worker.call("prepare", **control.request)
        except WorkerFailed as failure:
            error = str(failure) if failure.status == Status.ERROR else error
        else:
            setting = setting_label(config.tree() | {"cudnn_benchmark": False})  # which the control has too
            return Status.UNSUPPORTED, f"The model runs in eager fp32, but not with {setting}: {error}"
    return Status.ERROR, error + _name_valid_chunks(subject, error)


def _name_valid_chunks(subject: Subject, error: str) -> str:
    if _ABOUT_SIZE.search(error):
        with suppress(WorkerFailed), subject.worker("trying other chunk sizes") as worker:
            if sizes := worker.call("valid_chunks", **subject.request):
                return f" The model does not take this chunk size. It takes {' and '.join(map(str, sizes))}."
    return ""
