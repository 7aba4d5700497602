"""The files that come with bench-runner."""

from pathlib import Path


def shipped(name: str) -> Path:
    """Returns the path of a shipped file, which lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    if (package / name).exists():
        return package / name
    return package.parent / name
