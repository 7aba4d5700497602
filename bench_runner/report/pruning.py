"""What `prune` found, for a terminal. It takes the object of `prune --format json`."""

from operator import itemgetter
from typing import Any

from rich.console import Console

from bench_runner.core import units
from bench_runner.report.console import Field, print_table, say
from bench_runner.store.pruning.prune import Reason

_Line = dict[str, Any]

_LARGE_BYTES = 2**20
_WHY = {
    Reason.NEEDED: "that a result or a signature needs",
    Reason.IN_USE: "that a running or queued command may use",
    Reason.RECENT: "newer than --older-than",
    Reason.NOT_YOURS: "of other users",
}


def print_pruning(console: Console, pruning: dict[str, Any], command: str) -> None:
    """`command` is the one that would remove the files."""
    kinds = [{"kind": kind, **totals} for kind, totals in pruning["kinds"].items() if totals["files"]]
    lines = [*sorted(kinds, key=itemgetter("bytes"), reverse=True), {**pruning, "kind": "total"}]
    fields: list[Field[_Line]] = [
        Field("kind", itemgetter("kind"), is_number=False),
        Field("files", lambda line: f"{line['files']:,}"),
        Field("size", lambda line: units.size(line["bytes"])),
        Field("removed" if pruning["removed"] else "removable", _removable_size),
    ]
    print_table(console, fields, lines)

    large = [file for file in pruning["largest"] if file["bytes"] >= _LARGE_BYTES]
    if large and not pruning["removed"]:
        say(console, "The largest files:")
        for file in large:
            say(console, f"{units.size(file['bytes']):>10}  {file['path']}")
    for reason, totals in pruning["spared"].items():
        if totals["files"]:
            say(console, f"Kept: {_amount(totals['files'], totals['bytes'])} {_WHY[reason]}.")

    amount = _amount(pruning["removable_files"], pruning["removable_bytes"])
    if pruning["removed"]:
        say(console, f"Removed {amount}.")
    elif pruning["removable_files"]:
        say(console, f"Nothing was removed. To remove {amount}: {command}")
    else:
        say(console, "There is nothing to remove.")


def _removable_size(line: _Line) -> str:
    return units.size(line["removable_bytes"]) if line["removable_files"] else ""


def _amount(files: int, size_bytes: int) -> str:
    return f"{units.counted(files, 'file')} ({units.size(size_bytes)})"
