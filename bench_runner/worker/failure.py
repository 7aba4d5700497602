"""Gives an exception its status and a one-line cause."""

import re
from collections.abc import Iterator

import torch

from bench_runner.status import Status, Unsupported

_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA (driver )?error: out of memory|\[CUDA\]: out of memory"
    r"|(CUBLAS_STATUS|CUDNN_STATUS|CUSOLVER_STATUS|CUSPARSE_STATUS|CUFFT)_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|DefaultCPUAllocator: (can't allocate memory|not enough memory)|std::bad_alloc"
)
_MOST_CHARACTERS = 600


def classify(error: BaseException) -> tuple[Status, str]:
    for cause in _causes(error):
        if isinstance(cause, Unsupported):
            return Status.UNSUPPORTED, str(cause)
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            return Status.OOM, _summary(cause)
    for cause in reversed(list(_causes(error))):
        if isinstance(cause, RuntimeError) and (found := _OUT_OF_MEMORY.search(str(cause))):
            return Status.OOM, _summary(cause, start=str(cause).rfind("\n", 0, found.start()) + 1)
    return Status.ERROR, _summary(error)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what it wraps. An error that was merely being handled at the time is not a cause."""
    seen: list[BaseException] = []
    current: BaseException | None = error
    while isinstance(current, BaseException) and not any(current is earlier for earlier in seen):
        seen.append(current)
        yield current
        current = getattr(current, "inner_exception", None) or current.__cause__


def _summary(error: BaseException, start: int = 0) -> str:
    paragraph = " ".join(str(error)[start:].strip().split("\n\n")[0].split())
    if len(paragraph) > _MOST_CHARACTERS:
        paragraph = paragraph[: _MOST_CHARACTERS - 3] + "..."
    text = f"{type(error).__name__}: {paragraph}" if paragraph else type(error).__name__
    return text.encode(errors="replace").decode()
