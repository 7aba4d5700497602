"""The Python functions, which the top package hands out."""

from bench_runner.api.bundling import bundle
from bench_runner.api.comparing import bisect, compare, history
from bench_runner.api.exporting import check, export
from bench_runner.api.profiling import profile
from bench_runner.api.pruning import prune
from bench_runner.api.results import format_table, import_results, load, write_figure, write_report
from bench_runner.api.sweeps import benchmark, reproduce, sweep
from bench_runner.api.tuning import fit, tune

__all__ = [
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
