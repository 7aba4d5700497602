"""What a bundle holds, what it leaves out, and what the colleague needs besides."""

import shlex
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from rich.console import Console

from bench_runner.core import units
from bench_runner.report.console import Field, print_table, say
from bench_runner.run.bundles.manifest import Manifest

_MOST_LISTED_IN_A_FOLDER = 5  # of code. More become one line.


class _Line(TypedDict):
    kind: str
    name: str
    size_bytes: int


_FIELDS: tuple[Field[_Line], ...] = (
    Field("holds", lambda line: line["kind"], is_number=False),
    Field("size", lambda line: units.size(line["size_bytes"])),
    Field("file", lambda line: line["name"], is_number=False),
)


def bundle_as_json(manifest: Manifest, path: Path) -> dict[str, Any]:
    return {
        "file": str(path.absolute()),
        "size_bytes": path.stat().st_size,
        "sweep_id": manifest.sweep_id,
        "sweep_name": manifest.sweep_name,
        "signatures": [experiment.signature for experiment in manifest.experiments],
        "files": [{"name": name, **packed.model_dump()} for name, packed in manifest.files.items()],
        "left_out": [{"name": name, "reason": reason} for name, reason in manifest.left_out.items()],
        "data_sets": [data_set.model_dump(exclude={"stamp"}) for data_set in manifest.data_sets],
        **manifest.model_dump(include={"downloads", "variables", "packages", "notes"}),
        "command": _command(manifest, path),
    }


def print_bundle(console: Console, manifest: Manifest, path: Path) -> None:
    experiments = units.counted(len(manifest.experiments), "experiment")
    say(console, f"{path} ({units.size(path.stat().st_size)}) has the configs of {experiments}, and these files:")
    print_table(console, _FIELDS, _lines(manifest), may_drop=False)
    for name, reason in manifest.left_out.items():
        say(console, f"It leaves out {name}, since {reason}.", "yellow")
    for note in manifest.notes:
        say(console, note, "yellow")
    for data_set in manifest.data_sets:
        say(console, f"It needs a copy of the data set {data_set.name} ({data_set.digest}).")
    for download in manifest.downloads:
        say(console, f"It downloads {download}.")
    if manifest.variables:
        say(console, f"It needs these environment variables, and lacks their values: {', '.join(manifest.variables)}")
    say(console, f"To run it: {_command(manifest, path)}")


def _lines(manifest: Manifest) -> list[_Line]:
    """A line for each file, or for all the code in a folder that has much."""
    by_folder: dict[tuple[str, PurePosixPath], list[_Line]] = defaultdict(list)
    for name, packed in manifest.files.items():
        line = _Line(kind=packed.kind, name=name, size_bytes=packed.size_bytes)
        by_folder[packed.kind, PurePosixPath(name).parent].append(line)
    lines = []
    for (kind, folder), files in by_folder.items():
        if kind == "code" and len(files) > _MOST_LISTED_IN_A_FOLDER:
            size_bytes = sum(file["size_bytes"] for file in files)
            lines.append(_Line(kind=kind, name=f"{folder}/ ({len(files):,} files)", size_bytes=size_bytes))
        else:
            lines += files
    return lines


def _command(manifest: Manifest, path: Path) -> str:
    reference = manifest.sweep_name or manifest.sweep_id or manifest.experiments[0].signature
    copies = [f"{data_set.key}=PATH" for data_set in manifest.data_sets]
    return shlex.join(["bench-runner", "reproduce", reference, "--from", path.name, "--trust", *copies])
