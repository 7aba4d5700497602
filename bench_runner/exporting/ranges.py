"""The ranges of shapes that an export's programs were proven for, as a file of the folder."""

import json
from dataclasses import asdict
from pathlib import Path

from bench_runner.exporting import layout
from bench_runner.portable.shapes import ShapeRange


def write_ranges(program: object, folder: Path) -> None:
    """Writes the ranges of a program that takes several sizes, and nothing for any other."""
    from bench_runner.backends.routing.program import RoutedProgram  # with torch, which a reader does not need

    if isinstance(program, RoutedProgram):
        file = folder / layout.RANGES
        file.parent.mkdir(exist_ok=True)
        file.write_text(
            json.dumps({"ranges": list(map(asdict, program.ranges)), "splits_by_length": program.splits_by_length})
        )


def read_ranges(folder: Path) -> list[ShapeRange]:
    file = folder / layout.RANGES
    if not file.exists():
        return []
    return [
        ShapeRange(
            axes=tuple(map(tuple, saved["axes"])),
            bounds={name: (least, most) for name, (least, most) in saved["bounds"].items()},
            conditions=tuple(saved["conditions"]),
        )
        for saved in json.loads(file.read_bytes())["ranges"]
    ]


def splits_by_length(folder: Path) -> bool:
    """Whether the ranges are those of a padded batch's pieces. The folder must have ranges."""
    return bool(json.loads((folder / layout.RANGES).read_bytes())["splits_by_length"])
