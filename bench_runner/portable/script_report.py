"""What `run.py` tells its user, and the counts of a script's several processes. This module imports no torch."""

import json
import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bench_runner.portable.call_counts import Calls, total

PREFIX = "run.py: "  # of each line
_MOST_REASONS = 3  # in the last line


class Usage(Calls):
    """What a script has made of one export."""

    left_alone: list[str]  # why the export was not applied to a module of its class
    apply_s: float


Summary = dict[str, Usage]  # by the export's folder


def tell(message: str) -> None:
    """Writes a line to the process's standard error, whatever the script has made of `sys.stderr`."""
    with suppress(OSError, ValueError):
        if sys.__stderr__:
            print(PREFIX + " ".join(message.split()), file=sys.__stderr__, flush=True)


def warn(message: str, stacklevel: int) -> None:
    """Warns the caller. A script that `run.py` runs may raise or hide warnings, so there it is a line of ours."""
    if hasattr(sys, "_export_run"):
        tell(message)
    else:
        warnings.warn(message, stacklevel=stacklevel + 1)


class CountsFile:
    """Where a further process leaves its counts. It writes them after each call, since it may end by a signal."""

    def __init__(self, folder: str) -> None:
        self._file = Path(folder, f"{os.getpid()}-{os.urandom(4).hex()}.json")
        self._length = 0
        self._written: Summary = {}

    def write(self, summary: Summary) -> None:
        if summary == self._written:
            return
        self._written = summary
        # Padded, and never cut, so that the file is whole at any moment.
        content = json.dumps(summary).encode().ljust(self._length)
        with suppress(OSError):
            if not self._length:
                self._file.parent.mkdir(mode=0o700, exist_ok=True)
                self._file.touch()
            with self._file.open("r+b", buffering=0) as stream:
                stream.write(content)
            self._length = len(content)


def report(class_names: Mapping[str, Sequence[str]], counts_folder: str) -> None:
    """Tells how many calls of all the script's processes were fast. `class_names` are by the export's folder."""
    summaries: list[Summary] = []
    run = getattr(sys, "_export_run", None)
    if run:
        summaries.append(run.summary())
    for file in Path(counts_folder).glob("*.json"):
        with suppress(OSError, ValueError):
            summaries.append(json.loads(file.read_bytes()))
    shutil.rmtree(counts_folder, ignore_errors=True)
    texts = []
    for folder, names in class_names.items():
        text = _usage_text([summary[folder] for summary in summaries if folder in summary], names)
        if len(class_names) > 1:
            text = f"{Path(folder).name}: {text}"
        texts.append(text)
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # so that ours is the last line where both streams go to one file
    tell(" ".join(texts))


def _usage_text(usages: Sequence[Usage], class_names: Iterable[str]) -> str:
    calls = total(usages)
    count = calls["fast"] + calls["original"]
    left_alone = list(dict.fromkeys(reason for usage in usages for reason in usage["left_alone"]))
    if not count and left_alone:
        return f"The export was never used, since {left_alone[0]}."
    if not count:
        return f"The export was never used, since the script called no {' or '.join(class_names)}."
    reasons = [f"{reason} ({number:,})" for reason, number in calls["reasons"].items()]
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = ["and for other reasons"]
    text = f"{calls['fast']:,} of {count:,} calls were fast."
    if reasons:
        text += f" The others ran in your own code: {'; '.join(reasons)}."
    return text
