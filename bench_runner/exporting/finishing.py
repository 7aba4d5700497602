"""The last step of writing a folder: it is left with its weights once, and with only the code that it uses."""

from collections.abc import Mapping
from pathlib import Path

from bench_runner.exporting import layout, support


def finish(folder: Path, requirements: Mapping[str, str | None] = {}) -> None:
    """`requirements` has the release of each package that the folder needs, if it is installed."""
    from bench_runner.exporting.shared_weights import share_weights  # with NumPy, which few commands need

    share_weights(folder)
    support.keep_only_used(folder)
    write_requirements(folder / layout.REQUIREMENTS, requirements)


def write_requirements(file: Path, releases: Mapping[str, str | None]) -> None:
    lines = [f"{name}=={release}\n" if release else f"{name}\n" for name, release in sorted(releases.items())]
    file.write_text("".join(lines))
