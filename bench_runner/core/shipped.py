"""The files that come with bench-runner."""

from pathlib import Path


def shipped(name: str) -> Path:
    """They lie inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).exists() else package.parent / name
