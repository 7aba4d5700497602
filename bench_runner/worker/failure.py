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
_LOADER_DEATH = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: (\w[\w ]*)|exited unexpectedly)")
_FROM_A_LOADER = re.compile(r"Caught (\w+) in DataLoader worker.*\n(?:[\w.]+\.)?\1: (.*)", re.DOTALL)
_SHARED_MEMORY = (
    "Batches pass through shared memory (/dev/shm), so enlarge it, or lower data.workers or data.prefetch_factor."
)
_MOST_CHARACTERS = 600


def classify(error: BaseException) -> tuple[Status, str]:
    for cause in _causes(error):
        if isinstance(cause, Unsupported):
            return Status.UNSUPPORTED, str(cause)
        if isinstance(cause, RuntimeError) and (death := _LOADER_DEATH.search(str(cause))):
            deaths = filter(None, (_LOADER_DEATH.search(str(one)) for one in _causes(error)))
            return Status.CRASHED, _describe_loader_death(next((one[1] for one in deaths if one[1]), death[1]))
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            return Status.OOM, _summary(cause)
    for cause in reversed(list(_causes(error))):
        if isinstance(cause, RuntimeError) and (found := _OUT_OF_MEMORY.search(str(cause))):
            return Status.OOM, _summary(cause, start=str(cause).rfind("\n", 0, found.start()) + 1)
    return Status.ERROR, _summary(error)


def _describe_loader_death(signal: str | None) -> str:
    if signal == "Killed":
        return "A loader worker was killed by SIGKILL. The system does that when it runs out of memory."
    how = {"Bus error": "died of SIGBUS", None: "exited unexpectedly"}.get(signal, f"died of a signal ({signal})")
    return f"A loader worker {how}." + f" {_SHARED_MEMORY}" * (signal in ("Bus error", None))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what it wraps. An error that was merely being handled at the time is not a cause."""
    seen: list[BaseException] = []
    current: BaseException | None = error
    while isinstance(current, BaseException) and not any(current is earlier for earlier in seen):
        seen.append(current)
        yield current
        current = getattr(current, "inner_exception", None) or current.__cause__


def _summary(error: BaseException, start: int = 0) -> str:
    # A loader worker's error comes with its whole traceback as its message.
    message = inner[2] if (inner := _FROM_A_LOADER.match(str(error))) else str(error)[start:]
    paragraph = " ".join(message.strip().split("\n\n")[0].split())
    if re.search(r"shared memory|/torch_\d+.*No space", paragraph):
        paragraph += f" {_SHARED_MEMORY}"
    if len(paragraph) > _MOST_CHARACTERS:
        paragraph = paragraph[: _MOST_CHARACTERS - 3] + "..."
    text = f"{type(error).__name__}: {paragraph}" if paragraph else type(error).__name__
    return text.encode(errors="replace").decode()
