"""Reads graph breaks and recompiles from the records that torch.compile keeps anyway."""

import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from types import ModuleType

import torch

from bench_runner.profiling.findings.observed import GraphBreak, Recompiles
from bench_runner.scripts.place import Place, absolute, is_our_file, is_users_file

_TORCH_FOLDER = torch.__path__[0] + "/"
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_COMPILE_ID = re.compile(r"^\d+/\d+(_\d+)?: ")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_UNAVOIDABLE = re.compile(r"Tensor\.backward|autograd\.grad")
_LONGEST_REASON = 120


def graph_breaks() -> list[GraphBreak]:
    """Returns the breaks in the user's or a library's model. Those in torch itself are left out."""
    records = _records()
    if records is None:
        return []
    causes = [
        ([(frame.filename, frame.lineno) for frame in cause.user_stack], _first_line(cause.reason))
        for cause in list(records.graph_break_reasons)
    ]
    # A break in a loop or a `with` block leaves the whole function uncompiled, and counts as a failure.
    for compiled in records.get_compilation_metrics():
        if "Unsupported" in str(compiled.fail_type) and compiled.fail_user_frame_filename:
            function = (compiled.co_filename, compiled.co_firstlineno)
            line = (compiled.fail_user_frame_filename, compiled.fail_user_frame_lineno)
            reason = f"{_first_line(compiled.fail_reason)}, so all of `{compiled.co_name}` runs uncompiled"
            causes.append(([function, line], reason))
    found: dict[tuple[str, int], GraphBreak] = {}
    for frames, reason in causes:
        if not frames or _UNAVOIDABLE.search(reason):
            continue
        file = frames[-1][0]
        if not is_our_file(file) and not file.startswith(_TORCH_FOLDER):
            found.setdefault(frames[-1], GraphBreak(place=_users_place(frames), reason=reason))
    return list(found.values())


def recompiles() -> list[Recompiles]:
    records = _records()
    if records is None:
        return []
    now_s = time.time()
    found = []
    for code, failures in list(records.guard_failures.items()):
        if is_our_file(code.co_filename):
            continue
        identity = (code.co_filename, code.co_firstlineno, code.co_name)
        metrics = [
            compiled
            for compiled in records.get_compilation_metrics()
            if (compiled.co_filename, compiled.co_firstlineno, compiled.co_name) == identity and compiled.cache_size
        ]
        reasons = [getattr(compiled, "recompile_reason", None) for compiled in metrics]
        compiles = []
        for compiled in metrics:
            duration_s = compiled.entire_frame_compile_time_s or 0.0
            compiles.append((now_s - compiled.start_time - duration_s, duration_s))
        # The first recompile may have another reason than the one that keeps coming back.
        reason = str(failures[-1])
        frames = [(file, int(line)) for file, line in _FRAME.findall(reason)]
        found.append(
            Recompiles(
                function=_RESUMED.sub(r"\1", code.co_name),
                place=_users_place([(code.co_filename, code.co_firstlineno), *frames]),
                reason=_first_line(_COMPILE_ID.sub("", reason).partition("  #")[0]),
                count=len(metrics),
                repeats=max(Counter(_kind_of(reason) for reason in reasons if reason).values(), default=0),
                compiles=compiles,
            )
        )
    return found


def _records() -> ModuleType | None:
    return sys.modules.get("torch._dynamo.utils")


def _kind_of(reason: str) -> str:
    """Returns a failed check without the values in it."""
    return re.sub(r"\d+", "", _first_line(reason).partition("==")[0])


def _users_place(frames: Iterable[tuple[str, int]]) -> Place | None:
    """The frames are the outermost first."""
    for file, line in reversed(list(frames)):
        if is_users_file(file):
            return Place(absolute(file), line)
    return None


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_LONGEST_REASON].rstrip(". ")
