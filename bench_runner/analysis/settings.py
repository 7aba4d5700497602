"""A row's setting, baseline and benchmark, typed. They can be read also once a plug-in is gone."""

from bench_runner.config.setting import Baseline, Setting
from bench_runner.specs.benchmarks import BenchmarkSpec
from bench_runner.specs.devices import DeviceKind, kind_of
from bench_runner.specs.registry import BENCHMARKS
from bench_runner.store.rows import Row


def setting_of(row: Row) -> Setting:
    return Setting.stored(row["config"])


def baseline_in(row: Row) -> Baseline:
    return Baseline.stored(row["config"])


def benchmark_of(row: Row) -> type[BenchmarkSpec]:
    return BENCHMARKS.spec_or_base(row["benchmark"])


def ran_on(row: Row) -> DeviceKind:
    return kind_of(row["device"])
