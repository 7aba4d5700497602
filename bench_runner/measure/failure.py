"""Gives an exception its status and a one-line cause."""

import re
from collections.abc import Iterator
from contextlib import suppress
from traceback import extract_tb
from typing import NamedTuple

import torch

from bench_runner.config.registry import BrokenPlugin
from bench_runner.core.machine_faults import OUT_OF_MEMORY, machine_fault
from bench_runner.memory.culprit import describe_allocation
from bench_runner.status import Cause, DataDependentBranch, Status, Unsupported

# Errors that come of a full card, and of other things too.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    "CUFFT_INTERNAL_ERROR|unable to find an engine|Unable to find a valid cuDNN algorithm"
)
# Errors that an input of the wrong size gives, among others.
_PERHAPS_SIZE = re.compile(
    r"^(Runtime|Value|Einops|Index)Error.*(size|shape|dimension|divisible|length|padding|height|width)|^AssertionError",
    re.IGNORECASE,
)
_LOST_PEER = re.compile("Connection closed|Connection reset|gloo|NCCL|Broken pipe|DistNetworkError")
_NEARLY_FULL = 0.05
_LOADER_DEATH = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: (\w[\w ]*)|exited unexpectedly)")
_FROM_A_LOADER = re.compile(r"Caught (\w+) in DataLoader worker.*\n(?:[\w.]+\.)?\1: (?P<cause>.*)", re.DOTALL)
_FROM_TORCHSCRIPT = re.compile(
    r"operation failed in the TorchScript interpreter.*\n[\w.]*(?:Error|Exception): (?P<cause>.*)", re.DOTALL
)
_SHARED_MEMORY = (
    "Batches pass through shared memory (/dev/shm), so enlarge it, or lower data.workers or data.prefetch_factor."
)
_MOST_CHARACTERS = 600


class Failure(NamedTuple):
    """What a worker tells its supervisor of an exception."""

    status: Status
    message: str
    cause: Cause | None = None


def classify(error: BaseException) -> Failure:
    """Returns what an exception means for its row.

    Libraries tell their failures apart only by text, so this is the one place that reads an error's message.
    """
    return _by_type(error) or _by_message(error)


def _by_type(error: BaseException) -> Failure | None:
    for inner in _causes(error):
        if isinstance(inner, BrokenPlugin):
            return Failure(Status.ERROR, str(inner), Cause.PLUGIN)
        if isinstance(inner, DataDependentBranch):
            return Failure(Status.UNSUPPORTED, str(inner), Cause.DATA_DEPENDENT_BRANCH)
        if isinstance(inner, Unsupported):
            return Failure(Status.UNSUPPORTED, str(inner))
        if isinstance(inner, RuntimeError) and _LOADER_DEATH.search(str(inner)):
            return _loader_death(_signal_that_killed_loader(error))
        if _is_from_a_dead_sender(inner):
            return _loader_death(None)
        if isinstance(inner, torch.OutOfMemoryError | MemoryError):
            return Failure(Status.OOM, _out_of_memory(inner))
    return None


def _by_message(error: BaseException) -> Failure:
    for inner in reversed(list(_causes(error))):
        match = OUT_OF_MEMORY.search(str(inner))
        if match and _is_from_a_library(inner):
            line_start = str(inner).rfind("\n", 0, match.start()) + 1
            return Failure(Status.OOM, _out_of_memory(inner, start=line_start))
    summary = _summary(error)
    text = "\n".join(f"{type(inner).__name__}: {inner}" for inner in _causes(error))
    if _PERHAPS_OUT_OF_MEMORY.search(text) and _card_is_nearly_full():
        return Failure(Status.OOM, f"{summary} The card is nearly full.")
    fault = machine_fault(text)
    if fault:
        return Failure(Status.ERROR, f"The machine is at fault: {fault} {summary}", Cause.MACHINE)
    if isinstance(error, SystemExit) and any("argparse" in frame.filename for frame in extract_tb(error.__traceback__)):
        advice = "The code needs flags and gets none. Give them defaults, or parse them in a main()."
        return Failure(Status.ERROR, f"{summary}. {advice}")
    if _PERHAPS_OUT_OF_MEMORY.search(summary):
        return Failure(Status.ERROR, summary, Cause.PERHAPS_OOM)
    if _LOST_PEER.search(summary):
        return Failure(Status.ERROR, summary, Cause.LOST_PEER)
    if _PERHAPS_SIZE.search(summary):
        return Failure(Status.ERROR, summary, Cause.PERHAPS_SIZE)
    return Failure(Status.ERROR, summary)


def _is_from_a_library(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")


def _out_of_memory(error: BaseException, start: int = 0) -> str:
    """Returns the library's message from `start` on, without its noise, and with where the memory was asked for."""
    message = re.sub(r"\[enforce fail at .*?\] .*?\. |Error code 12 \(.*\)", "", _summary(error, start))
    return f"{message.rstrip('. ')}. {describe_allocation(error)}".rstrip()


def _card_is_nearly_full() -> bool:
    with suppress(RuntimeError):  # The failure may have poisoned the context.
        if torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            return free < _NEARLY_FULL * total
    return False


def _is_from_a_dead_sender(error: BaseException) -> bool:
    """Whether fetching a batch's memory from a loader worker failed, which can come before its death is noticed."""
    return isinstance(error, ConnectionError | EOFError | FileNotFoundError) and any(
        frame.name == "rebuild_storage_fd" for frame in extract_tb(error.__traceback__)
    )


def _signal_that_killed_loader(error: BaseException) -> str | None:
    for inner in _causes(error):
        death = _LOADER_DEATH.search(str(inner))
        if death and death[1]:
            return death[1]
    return None


def _loader_death(signal: str | None) -> Failure:
    if signal == "Killed":
        message = "A loader worker was killed by SIGKILL. The system does that when it runs out of memory."
        return Failure(Status.CRASHED, message, Cause.KILLED)
    if signal == "Bus error":
        return Failure(Status.CRASHED, f"A loader worker died of SIGBUS. {_SHARED_MEMORY}")
    if signal is None:
        return Failure(Status.CRASHED, f"A loader worker exited unexpectedly. {_SHARED_MEMORY}")
    return Failure(Status.CRASHED, f"A loader worker died of a signal ({signal}).")


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what it wraps. An error that was merely being handled at the time is not a cause."""
    seen: list[BaseException] = []
    current: BaseException | None = error
    while isinstance(current, BaseException) and not any(current is earlier for earlier in seen):
        seen.append(current)
        yield current
        current = getattr(current, "inner_exception", None) or current.__cause__


def _summary(error: BaseException, start: int = 0) -> str:
    """Returns the error's type and the first paragraph of its message, on one line."""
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
