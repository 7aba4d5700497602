"""What the timing processes are asked, against scripted workers."""

import pytest

from bench_runner.run.workers.process import WorkerFailed
from bench_runner.timing.alone import time_alone
from bench_runner.timing.figures import time_columns
from bench_runner.timing.telemetry import Telemetry
from tests.fake_workers import scripted_pool
from tests.harness import config_of, known

pytestmark = pytest.mark.quick
STEP_S = 0.02


def prepared(**facts):
    return {
        "facts": {"source_files": {}} | facts,
        "work_sizes": {"items": 4, "work": 4, "round": 1},
        "warnings": [],
        "wrap_s": 0.0,
        "first_steps": [1.0],
        "settling_steps": 1,
    }


def timed(*overrides, prepare=None):
    pool = scripted_pool(
        prepare=prepare or prepared(),
        sample=lambda count: {"seconds": {"step": [STEP_S] * count}, "counters": {}, "loss": None},
        peak={"columns": {"peak_memory_bytes": 8}, "seconds": [0.5]},
        finish={"problem": None, "figures": {}},
        host_memory={},
        parts_alone={},
        growth=0,
        **dict.fromkeys(["watch_growth", "settle", "time_with_full_queue"]),
    )
    factory = pool.factory(config_of(*known("Scales"), "suite=inference", "threads=1", *overrides))
    facts = {}
    return time_columns(factory, time_alone(factory, facts, Telemetry(None))) | facts, pool


def test_steady_steps_take_three_processes_of_which_the_first_gives_the_memory():
    columns, pool = timed()
    assert (columns["processes"], columns["samples"], columns["peak_memory_bytes"]) == (3, 30, 8)
    assert (columns["time_max_s"], columns["throughput"]) == (STEP_S, 4 / STEP_S)
    assert [request.worker for request in pool.asked("peak") + pool.asked("growth")] == [0, 0]


def test_the_export_time_is_that_of_the_first_process():
    columns, _ = timed("timing.processes=2", prepare=[prepared(export_s=9.0), prepared(export_s=0.1)])
    assert columns["export_s"] == 9


def test_processes_that_saw_other_source_files_are_not_pooled():
    with pytest.raises(WorkerFailed, match="edited"):
        timed(prepare=[prepared(), prepared(source_files={"net.py": "other"})])
