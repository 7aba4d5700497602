from pathlib import Path

import pytest

from bench_runner.launch.workers import Deadline, WorkerPool
from tests.harness import column, experiment, hanging_pids, is_running, known

MIB = 2**20


def test_memory_peaks_are_right_in_either_order(sweep):
    down = column(sweep(*known("Allocates", mib=1), "suite=inference", "batch_size=64,1"), "peak_memory_bytes")
    up = column(sweep(*known("Allocates", mib=1), "suite=inference", "batch_size=1,64"), "peak_memory_bytes")
    assert down == up[::-1] == pytest.approx([64 * MIB, MIB], rel=0.001)


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ("oom", "oom", "can't allocate memory"),
        ("shape_error", "error", "cannot be multiplied"),
        ("sigkill", "crashed", "SIGKILL. The system does that when it runs out of memory"),
        ("fork_and_die", "crashed", "SIGKILL"),
        ("sigsegv", "crashed", "SIGSEGV"),
        ("hard_exit", "crashed", "code 7"),
        ("soft_exit", "error", "SystemExit"),
        ("kill_server", "crashed", "fork server"),
    ],
)
def test_a_failure_is_a_row_and_the_next_experiment_runs(sweep, how, status, message):
    rows = sweep(*known("Misbehaves", how=how, at_batch=2), "suite=inference", "batch_size=1,2,4")
    assert column(rows, "status") == ["ok", status, "ok"]
    assert message in rows[1]["error"]
    assert rows[1]["time_s"] is rows[1]["peak_memory_bytes"] is None


def test_a_hang_is_a_timeout_and_takes_its_children_along(sweep):
    (row,) = sweep(*known("Misbehaves", how="hang"), "suite=inference", "timeout_s=3")
    assert (row["status"], row["error"]) == ("timeout", "It did not finish within timeout_s=3.")
    assert not any(map(is_running, hanging_pids()))


def test_every_measurement_has_its_own_process_and_numbers_fix_the_steps(sweep):
    (row,) = sweep(*known("Spies"), "suite=inference", "timing.processes=3", "timing.warmup=4", "timing.iterations=5")
    pids = [line.split()[0] for line in Path("calls").read_text().splitlines()]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [9, 9, 9, 2]  # the last is the memory pass
    assert (row["samples"], row["processes"], row["warmup_steps"]) == (15, 3, 4)


def test_a_failure_after_the_first_step_keeps_what_is_known(sweep):
    (row,) = sweep(*known("Misbehaves", how="own_error", from_call=3), "suite=inference", "precision=bf16")
    assert (row["status"], row["parameters"], row["time_s"]) == ("error", 1, None)


def test_a_precision_is_blamed_only_if_the_model_runs_without_it(sweep):
    rows = sweep(*known("Misbehaves", how="fp32_only,shape_error"), "suite=inference", "precision=bf16")
    assert column(rows, "status") == ["unsupported", "error"]
    assert "not implemented for torch.bfloat16" in rows[0]["error"]


def test_spawned_workers_do_the_same():
    request = {"config": experiment(*known("Scales")).config, "benchmark": "train", "device": "cpu", "cache_dir": "."}
    with WorkerPool(start_method="spawn") as pool, pool.start(None, Deadline(None)) as worker:
        assert worker.call("prepare", **request)["facts"]["parameters"] == 1
        assert len(worker.call("sample", count=3)["seconds"]["backward"]) == 3
    assert not is_running(worker.pid)
