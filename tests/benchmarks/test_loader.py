import os
import statistics
from pathlib import Path

import pytest

from bench_runner.launch.subject import Site, Subject
from bench_runner.launch.workers import Deadline
from bench_runner.measure.telemetry import Telemetry
from tests.benchmarks.test_pairing import MODEL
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


def test_telemetry_moves_a_timing_by_under_one_percent(pool):
    """One process takes turns with and without it. The mean, since a reading touches only a few steps."""
    config = config_of(*MODEL, "+model.kwargs.extra=0", "threads=1")
    site, telemetry, ratios = Site(pool, "cpu", Path(os.devnull), Deadline(None)), Telemetry(None), []
    with Subject(config, "inference", site) as subject, subject.worker("telemetry") as worker:
        worker.call("prepare", **subject.request)

        def take():
            return statistics.fmean(worker.call("sample", count=70)["seconds"]["step"])

        for _ in range(60):
            before = take()
            with telemetry.measuring(worker.pids):
                watched = take() + take()
            ratios.append(watched / (before + take()))
    print(f"\ntelemetry moved the time by {statistics.median(ratios) - 1:+.2%}")
    assert abs(statistics.median(ratios) - 1) < 0.01
