"""A row's setting, baseline and benchmark, typed. They can be read also once a plug-in is gone."""

import math

from bench_runner.benchmarks.spec import BenchmarkSpec
from bench_runner.config.registry import BENCHMARKS
from bench_runner.config.setting import Baseline, Setting
from bench_runner.core.columns import Figures
from bench_runner.core.row import Row
from bench_runner.devices.spec import DeviceKind, kind_of


def setting_of(row: Row) -> Setting:
    return Setting.stored(row["config"])


def baseline_in(row: Row) -> Baseline:
    return Baseline.stored(row["config"])


def benchmark_of(row: Row) -> type[BenchmarkSpec]:
    return BENCHMARKS.spec_or_base(row["benchmark"])


def ran_on(row: Row) -> DeviceKind:
    return kind_of(row["device"])


def was_cut_off(row: Row) -> bool:
    """Whether a run reached its timeout. If that happened in its check or its pairs, its status is still `ok`."""
    return bool((row["elapsed_s"] or 0) >= (row["config"]["timeout_s"] or math.inf))


def is_untrained(row: Row | Figures) -> bool:
    """Whether some of the model's weights are random."""
    return row["weights"] in ("random", "partial") or bool(row.get("seeded_weights"))
