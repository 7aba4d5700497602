"""Gives an exception its status and a one-line cause."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from traceback import extract_tb

import torch

from bench_runner.specs.registry import BrokenPlugin
from bench_runner.status import MACHINE_FAULT, PERHAPS_OUT_OF_MEMORY, Status, Unsupported
from bench_runner.worker.memory.culprit import describe_allocation

_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA (driver )?error: out of memory|\[CUDA\]: out of memory"
    r"|(CUBLAS_STATUS|CUDNN_STATUS|CUSOLVER_STATUS|CUSPARSE_STATUS|CUFFT)_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|DefaultCPUAllocator: (can't allocate memory|not enough memory)|std::bad_alloc"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator"  # on a MIG slice
    r"|Cuda failure (2 )?'out of memory'"  # from NCCL
    r"|Failed to allocate (memory for requested buffer|\d+ bytes of memory)"  # from ONNX Runtime and OpenVINO
)
_NEARLY_FULL = 0.05
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")
_LEAST_FREE_BYTES = 2**20
_OTHER_FAULTS = {
    r"Too many open files": "it is out of file descriptors. Raise `ulimit -n`.",
    r"Read-only file system|Input/output error|Stale file handle": "a file system failed.",
    r"InvalidCxxCompiler|Failed to find C compiler": "it has no compiler. Install g++, or set CXX.",
    r"Killed signal terminated program|cc1plus: out of memory": "the compiler ran out of memory.",
    r"Python\.h: No such file": "it lacks Python's headers. Install python3-dev.",
    r"CUDA_HOME environment variable is not set": "it lacks the CUDA toolkit. Install it, and set CUDA_HOME.",
}
_LOADER_DEATH = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: (\w[\w ]*)|exited unexpectedly)")
_FROM_A_LOADER = re.compile(r"Caught (\w+) in DataLoader worker.*\n(?:[\w.]+\.)?\1: (?P<cause>.*)", re.DOTALL)
_FROM_TORCHSCRIPT = re.compile(
    r"operation failed in the TorchScript interpreter.*\n[\w.]*(?:Error|Exception): (?P<cause>.*)", re.DOTALL
)
_SHARED_MEMORY = (
    "Batches pass through shared memory (/dev/shm), so enlarge it, or lower data.workers or data.prefetch_factor."
)
_MOST_CHARACTERS = 600


def classify(error: BaseException) -> tuple[Status, str]:
    for cause in _causes(error):
        if isinstance(cause, BrokenPlugin):
            return Status.ERROR, str(cause)
        if isinstance(cause, Unsupported):
            return Status.UNSUPPORTED, str(cause)
        if isinstance(cause, RuntimeError) and (death := _LOADER_DEATH.search(str(cause))):
            deaths = filter(None, (_LOADER_DEATH.search(str(one)) for one in _causes(error)))
            return Status.CRASHED, _describe_loader_death(next((one[1] for one in deaths if one[1]), death[1]))
        if _is_from_a_dead_sender(cause):
            return Status.CRASHED, _describe_loader_death(None)
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            return Status.OOM, _out_of_memory(cause)
    for cause in reversed(list(_causes(error))):
        if _is_from_a_library(cause) and (found := _OUT_OF_MEMORY.search(str(cause))):
            return Status.OOM, _out_of_memory(cause, start=str(cause).rfind("\n", 0, found.start()) + 1)
    text = "\n".join(f"{type(cause).__name__}: {cause}" for cause in _causes(error))
    if PERHAPS_OUT_OF_MEMORY.search(text) and _card_is_nearly_full():
        return Status.OOM, f"{_summary(error)} The card is nearly full."
    if fault := _machine_fault(text):
        return Status.ERROR, f"{MACHINE_FAULT} {fault} {_summary(error)}"
    if isinstance(error, SystemExit) and any("argparse" in frame.filename for frame in extract_tb(error.__traceback__)):
        return (
            Status.ERROR,
            f"{_summary(error)}. The code needs flags and gets none. Give them defaults, or parse them in a main().",
        )
    return Status.ERROR, _summary(error)


def _is_from_a_library(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")


def _out_of_memory(error: BaseException, start: int = 0) -> str:
    said = re.sub(r"\[enforce fail at .*?\] .*?\. |Error code 12 \(.*\)", "", _summary(error, start))
    return f"{said.rstrip('. ')}. {describe_allocation(error)}".rstrip()


def _card_is_nearly_full() -> bool:
    with suppress(RuntimeError):  # The failure may have poisoned the context.
        if torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            return free < _NEARLY_FULL * total
    return False


def _machine_fault(text: str) -> str | None:
    """Compilers and archives do not always say why they could not write, so the free space is read too."""
    if "/torch_" in text and "No space" in text:  # shared memory, which `_summary` explains
        return None
    folder = os.environ.get("TMPDIR", "/tmp")
    is_full = Path(folder).is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES
    if is_full or _FULL_DISK.search(text):
        return f"a disk is full or at its limit. Compiling and verifying write to {folder}: make room, or set TMPDIR."
    return next((fault for pattern, fault in _OTHER_FAULTS.items() if re.search(pattern, text)), None)


def _is_from_a_dead_sender(error: BaseException) -> bool:
    """A batch's memory is fetched from the loader worker that made it, which can fail before its death is noticed."""
    return isinstance(error, ConnectionError | EOFError | FileNotFoundError) and any(
        frame.name == "rebuild_storage_fd" for frame in extract_tb(error.__traceback__)
    )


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
    # A loader worker's error, and TorchScript's, come after a whole traceback.
    inner = _FROM_A_LOADER.match(str(error)) or _FROM_TORCHSCRIPT.search(str(error))
    message = inner["cause"] if inner else str(error)[start:]
    paragraph = " ".join(message.strip().split("\n\n")[0].split())
    if re.search(r"shared memory|/torch_\d+.*No space", paragraph):
        paragraph += f" {_SHARED_MEMORY}"
    if len(paragraph) > _MOST_CHARACTERS:
        paragraph = paragraph[: _MOST_CHARACTERS - 3] + "..."
    text = f"{type(error).__name__}: {paragraph}" if paragraph else type(error).__name__
    return text.encode(errors="replace").decode()
