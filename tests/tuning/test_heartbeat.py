"""Progress is never silent for long, and shows no time beside a search's speed-up."""

import io
import queue

import pytest

from bench_runner.report.heartbeat import Heartbeat
from bench_runner.report.progress import Progress
from bench_runner.store.rows import planned_row
from tests.harness import experiment, known

pytestmark = pytest.mark.quick


class Lines(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = queue.Queue()

    def write(self, text):
        self.written.put(text)
        return super().write(text)


def test_a_silence_is_broken_again_and_again_with_what_is_running():
    lines = Lines()
    heartbeat = Heartbeat(lines, quiet_s=0.01)
    heartbeat.began("quantizing")
    heartbeat.benchmark_advanced("layer 3")
    with heartbeat:
        beats = [lines.written.get(timeout=60) for _ in range(3)]
    assert all("quantizing" in beat and "layer 3" in beat for beat in beats)


def test_a_short_command_has_no_heartbeat_and_does_not_wait_for_one():
    lines = Lines()
    with Heartbeat(lines, quiet_s=3600) as heartbeat:
        heartbeat.note("Only this.")
    assert lines.getvalue() == "Only this.\n"


def test_a_probe_with_a_speedup_shows_no_time_of_its_own(store):
    row = planned_row(experiment(*known("Scales")), "inference", "sweep", 0) | {"status": "ok", "time_s": 0.125}
    lines = Lines()
    progress = Progress(lines, store)
    progress.sweep_started("sweep", [])
    progress.benchmark_finished(row)
    progress.benchmark_finished(row | {"speedup": 1.5, "verdict": "faster"})
    _, alone, paired = lines.getvalue().splitlines()
    assert "125 ms" in alone
    assert "1.50x" in paired and " ms" not in paired
