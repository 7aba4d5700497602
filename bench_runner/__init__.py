"""Sweep the settings of PyTorch models, and keep results that a signature reproduces."""

from typing import TYPE_CHECKING, Any

from bench_runner.core.errors import BenchError, UsageError

if TYPE_CHECKING:
    from bench_runner.api import (
        benchmark,
        bisect,
        bundle,
        check,
        compare,
        export,
        fit,
        format_table,
        history,
        import_results,
        load,
        profile,
        prune,
        reproduce,
        sweep,
        tune,
        write_figure,
        write_report,
    )

__version__ = "0.1.0"
__all__ = [
    "BenchError",
    "UsageError",
    "benchmark",
    "bisect",
    "bundle",
    "check",
    "compare",
    "export",
    "fit",
    "format_table",
    "history",
    "import_results",
    "load",
    "profile",
    "prune",
    "reproduce",
    "sweep",
    "tune",
    "write_figure",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """The functions bring pandas and Hydra with them, which `--help` and the workers are not to wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bench_runner import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
