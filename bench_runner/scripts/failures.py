"""The messages about a script that fails, calls no module or waits."""

import re
import signal
from collections.abc import Sequence

from bench_runner.core.errors import BenchError
from bench_runner.scripts.boot.channel import Event, Kind
from bench_runner.scripts.boot.stacks import is_ours
from bench_runner.scripts.command import ScriptCommand

_MOST_LINES = 80
_MOST_TRACEBACK_LINES = 300
_MOST_COLUMNS = 2000
_SHELL_SIGNAL_BASE = 128
_FRAME = re.compile(r'(?P<margin>.*?  )File "(?P<file>[^"]*)", line \d+')
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TORCHRUN_FAILURE = "ChildFailedError"
GIVE_INPUT = "Give it its input by an argument or through bench-runner, as in: echo yes | bench-runner ..."


class ScriptError(BenchError):
    """The script failed, called no module, or waited for input. The message holds its own traceback, if any."""


def at(place: str) -> str:
    """Returns ` at PLACE`, or nothing if the place is not known."""
    if not place:
        return ""
    return f" at {place}"


def without_our_frames(text: str) -> str:
    """Removes bench-runner's frames from the tracebacks in a text, also where each line has a rank before it."""
    kept = []
    margin = None  # of the frame that is being left out, whose source is indented further
    for line in text.split("\n"):
        if margin is not None and line.startswith(margin + " "):
            continue
        margin = None
        frame = _FRAME.match(line)
        # Python hides the import system's frames, unless one of ours lies among them.
        if frame and (is_ours(frame["file"]) or frame["file"].startswith("<frozen importlib")):
            margin = frame["margin"]
        else:
            kept.append(line)
    return "\n".join(kept)


def last_lines(output: str, count: int = _MOST_LINES) -> str:
    """Returns the end of an output, with only the last state of each progress bar."""
    lines = without_our_frames(_COLOUR.sub("", output)).rstrip().split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2][:_MOST_COLUMNS] for line in lines[-count:])


def describe_failure(command: ScriptCommand, code: int, events: Sequence[Event], stdout: str, stderr: str) -> str:
    """Returns the message for a script that failed. `code` is 0 if only one of its processes did."""
    evidence = _evidence(events, stdout, stderr)
    headline = f"{command} {_how_it_ended(code)}"
    empty_reads = [event.text for event in events if event.kind is Kind.NO_INPUT]
    if empty_reads and re.search("EOFError|BdbQuit", evidence):
        headline = f"{command} waits for input{at(empty_reads[-1])}, and there is none. {GIVE_INPUT}"
    elif re.search(r"Error: .*'/dev/tty'", evidence):
        headline = f"{command} waits for input from the terminal, which a watched script does not have. {GIVE_INPUT}"
    elif empty_reads:
        headline += f" It had found no input{at(empty_reads[-1])}."
    return f"{headline}\n{evidence}".rstrip()


def describe_no_module(command: ScriptCommand, events: Sequence[Event], stderr: str) -> str:
    """Returns the message for a script that ended without calling a module."""
    kinds = {event.kind for event in events}
    if Kind.BOOTED not in kinds:
        reason = "It started no Python that can be watched: 3.10 or later, on this machine, and without -I, -E or -S."
    elif Kind.IMPORTED_TORCH not in kinds:
        reason = "It never imported torch."
    else:
        reason = (
            "Check that these arguments make it run its model. A model that is only functions, a TorchScript "
            "function or another runtime's session cannot be seen: call it from the forward of an nn.Module."
        )
    message = f"{command} ended, and called no module (torch.nn.Module). {reason}{empty_input_hint(events)}"
    if stderr.strip():
        message += f"\nIts standard error ends with:\n{last_lines(stderr, 20)}"
    return message


def empty_input_hint(events: Sequence[Event]) -> str:
    """Returns a further line if the script has read standard input and found it empty, or else nothing."""
    for event in events:
        if event.kind is Kind.NO_INPUT:
            return f"\nIt waits for input{at(event.text)}, and there was none. {GIVE_INPUT}"
    return ""


def _how_it_ended(code: int) -> str:
    if code == 0:
        return "failed in one of its processes."
    number = -code
    if code > _SHELL_SIGNAL_BASE:
        number = code - _SHELL_SIGNAL_BASE
    if number == signal.SIGKILL:
        return "was killed by SIGKILL, which is how the system ends a process when memory runs out."
    if code < 0:
        names = {known.value: known.name for known in signal.Signals}
        return f"was killed by {names.get(number, f'signal {number}')} ({signal.strsignal(number)})."
    return f"failed with exit code {code}."


def _evidence(events: Sequence[Event], stdout: str, stderr: str) -> str:
    """Returns the traceback of the process that failed first, since the other ranks only follow it."""
    with_torch = {event.pid for event in events if event.kind is Kind.IMPORTED_TORCH}
    crashes = [
        event for event in events if event.kind is Kind.CRASHED and event.text and _TORCHRUN_FAILURE not in event.text
    ]
    if with_torch:  # Another Python may only have been a probe, whose failure the script expected.
        crashes = [event for event in crashes if event.pid in with_torch]
    if crashes:
        return last_lines(crashes[0].text, _MOST_TRACEBACK_LINES)
    return last_lines(stderr) or last_lines(stdout, 20)
