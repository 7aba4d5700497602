import os
import statistics
from pathlib import Path

import pytest

from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from bench_runner.timing import telemetry
from tests.bench.accuracy.test_pairing import MODEL
from tests.harness import config_of, delayed, steps

pytestmark = pytest.mark.benchmark


@pytest.mark.parametrize(("workers", "read_s"), [(0, 0.04), (2, 0.04), (2, 0.01)])
def test_known_delays_are_read_within_a_tenth(sweep, workers, read_s):
    data = [*delayed(read_s=read_s, transform_s=0.01), f"data.workers={workers}", "batch_size=4"]
    (row,) = sweep(*steps(forward_s=0.02, backward_s=0.03), *data, "suite=pipeline", base=["device=cpu", "threads=1"])
    loader_s = 4 * (read_s + 0.01) / max(1, workers)
    wait_s = max(0, loader_s - 0.05) if workers else loader_s
    expected = {"read_s": 4 * read_s, "transform_s": 0.04, "forward_s": 0.02, "backward_s": 0.03, "compute_s": 0.05}
    expected |= {"loader_s": loader_s, "data_wait_s": wait_s, "time_s": wait_s + 0.05}
    expected["loader_overhead"] = max(0, loader_s / 0.05 - 1)
    errors = {name: row[name] / value - 1 for name, value in expected.items() if value}
    print(
        f"\n{workers} workers, {row['bottleneck']}:",
        ", ".join(f"{name} {error:+.1%}" for name, error in errors.items()),
    )
    assert max(map(abs, errors.values())) <= 0.1 and row["bottleneck"] == ("data" if loader_s > 0.05 else "compute")
    assert wait_s or (row["data_wait_s"] < 0.005 and row["loader_overhead"] == 0)


@pytest.mark.parametrize(
    ("suite", "change", "expected"),
    [
        ("loader", "data.workers=0,4", 4),
        ("loader", "data.workers=4,2", 0.5),
        ("loader", "data.prefetch_factor=1,8", 1),
        ("pipeline", "data.workers=0,4", 110 / 30),  # The model sets the pace.
        ("pipeline", "data.workers=0,2", 110 / 40),  # The loader does.
        ("pipeline", "data.prefetcher=false,true", 1),
    ],
)
def test_a_variants_speedup_is_the_true_one(sweep, suite, change, expected):
    work = [*steps(forward_s=0.03), *delayed(read_s=0.02, count=16), "batch_size=4", f"suite={suite}"]
    effort = ["device=cpu", "threads=1", "timing.processes=2", "timing.budget_s=1"]
    _, row = sweep(*work, change, f"variants=[{change.partition('=')[0]}]", base=effort)
    print(f"\n{suite} {change}: {row['speedup']:.3f}x, and the truth is {expected:g}x")
    assert (row["paired"], row["verification"]) == (True, "passed")
    assert row["speedup"] == pytest.approx(expected, rel=0.1)


def test_telemetry_moves_a_timing_by_under_one_percent(pool, monkeypatch):
    """Only short turns cancel the machine's drift, so it reads 25 times as often as usual, and the effect is scaled."""
    monkeypatch.setattr(telemetry, "PERIOD_S", telemetry.PERIOD_S / 25)
    monkeypatch.setattr(telemetry, "_LEAST_CPU_S", 0)
    config = config_of(*MODEL, "+model.kwargs.extra=0", "threads=1")
    site, watcher, ratios = RunContext(pool, "cpu", Path(os.devnull), Deadline(None)), telemetry.Telemetry(None), []
    with WorkerFactory(config, "inference", site) as subject, subject.worker("telemetry") as worker:
        worker.call(Requests.prepare, subject.build)

        def take():
            return sum(worker.call(Requests.sample, count=6)["seconds"]["step"])

        for _ in range(200):
            before = take()
            with watcher.measuring(worker.pids):
                watched = take() + take()
            ratios.append(watched / (before + take()))
    effect = statistics.median(ratios) - 1
    print(f"\nreading 25 times as often moved the time by {effect:+.2%}, which is {effect / 25:+.3%} at the usual rate")
    assert abs(effect / 25) < 0.01 and len(watcher.series["cpu_load_percent"]) > 200
