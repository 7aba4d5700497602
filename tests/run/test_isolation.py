import signal
from pathlib import Path

import psutil
import pytest

from bench_runner.core.limits import MAX_LOG_BYTES
from bench_runner.protocol import Requests
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, WorkerFailed
from tests.harness import column, convnet, experiment, hanging_pids, is_running, known, wait_until, write

MIB = 2**20


def test_memory_peaks_are_right_in_either_order(sweep):
    down = column(sweep(*known("Allocates", mib=1), "suite=inference", "batch_size=64,1"), "peak_memory_bytes")
    up = column(sweep(*known("Allocates", mib=1), "suite=inference", "batch_size=1,64"), "peak_memory_bytes")
    assert down == up[::-1] == pytest.approx([64 * MIB, MIB], rel=0.001)


@pytest.mark.parametrize(
    ("how", "status", "cause", "message"),
    [
        ("oom", "oom", None, "can't allocate memory"),
        ("shape_error", "error", "perhaps_size", "cannot be multiplied"),
        ("sigkill", "crashed", "killed", "SIGKILL. The system does that when it runs out of memory"),
        ("fork_and_die", "crashed", "killed", "SIGKILL"),
        ("sigsegv", "crashed", None, "SIGSEGV"),
        ("hard_exit", "crashed", None, "code 7"),
        ("soft_exit", "error", None, "SystemExit"),
        ("kill_server", "crashed", None, "fork server"),
    ],
)
def test_a_failure_is_a_row_and_the_next_experiment_runs(sweep, how, status, cause, message):
    rows = sweep(*known("Misbehaves", how=how, at_batch=2), "suite=inference", "batch_size=1,2,4")
    assert column(rows, "status") == ["ok", status, "ok"]
    assert rows[1]["cause"] == cause and message in rows[1]["error"]
    assert rows[1]["time_s"] is rows[1]["peak_memory_bytes"] is None


def test_a_hang_is_a_timeout_and_takes_its_children_along(sweep):
    (row,) = sweep(*known("Misbehaves", how="hang"), "suite=inference", "timeout_s=3")
    assert (row["status"], row["error"]) == ("timeout", "It did not finish within timeout_s=3.")
    assert not any(map(is_running, hanging_pids()))


@pytest.mark.parametrize(("warmup", "calls"), [(4, [10, 9, 9]), (2, [8, 7, 7, 2])])
def test_every_measurement_has_its_own_process_and_numbers_fix_the_steps(sweep, warmup, calls):
    """A warm-up of two steps is too short to take the memory in. The first process also counts the FLOPs."""
    timing = ["timing.processes=3", f"timing.warmup={warmup}", "timing.iterations=5"]
    (row,) = sweep(*known("Spies"), "suite=inference", *timing)
    pids = [line.split()[0] for line in Path("calls").read_text().splitlines()]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == calls
    assert (row["samples"], row["processes"], row["warmup_steps"]) == (15, 3, warmup)


def test_memory_from_the_warm_up_is_that_of_a_process_of_its_own(sweep):
    rows = sweep(*convnet(width=32), "precision=fp32,amp_fp16", "suite.train.optimizer=adam", "timing.warmup=1,5")
    peaks = {1: [], 5: []}
    for row in rows:
        peaks[row["config"]["timing"]["warmup"]].append((row["peak_memory_bytes"], row["step_memory_bytes"]))
    assert peaks[1] == peaks[5] and len(set(peaks[1])) == 4


def test_no_timed_step_runs_under_the_profiler(sweep):
    sweep(*known("SeesTheProfiler"), "suite=inference", "timing.warmup=3")
    assert Path("calls").read_text().split() == ["True"] * 2 + ["False"] * (3 + 1)  # The last counts the FLOPs.


def test_a_log_keeps_its_ends_and_stays_within_its_limit(sweep, store):
    (row,) = sweep(*known("Misbehaves", how="babble"), "suite=inference")
    log = store.log_path(row["signature"], row["run_id"]).read_text()
    assert len(log) <= MAX_LOG_BYTES and log.count("its middle is cut out") == 1
    assert "first words" in log[:200] and "last words" in log[-200:] and "it was cut meanwhile" in row["error"]


@pytest.mark.parametrize("call", [2, 3])
def test_a_failure_after_the_first_step_keeps_what_is_known(sweep, call):
    (row,) = sweep(
        *known("Misbehaves", how="own_error", from_call=call), "suite=inference", "precision=bf16", "timing.warmup=3"
    )
    assert (row["status"], row["parameters"], row["time_s"]) == ("error", 1, None)


def test_a_precision_is_blamed_only_if_the_model_runs_without_it(sweep):
    rows = sweep(*known("Misbehaves", how="fp32_only,shape_error"), "suite=inference", "precision=bf16")
    assert column(rows, "status") == ["unsupported", "error"]
    assert "not implemented for torch.bfloat16" in rows[0]["error"]


def test_an_error_between_two_requests_is_the_reply_to_the_next(pool):
    request = {"config": experiment(*known("RaisesOnSignal")).plain, "benchmark": "inference", "device": "cpu"}
    with pool.client(None, Deadline(60)) as worker:
        worker.call(Requests.prepare, request | {"cache_dir": "."})
        psutil.Process(worker.pids[0]).send_signal(signal.SIGCHLD)
        wait_until(lambda: not is_running(worker.pids[0]))
        with pytest.raises(WorkerFailed, match="A loader worker died of SIGBUS"):
            worker.call(Requests.sample, count=1)


@pytest.mark.slow
def test_a_server_that_is_told_to_stop_leaves_the_supervisor_its_files():
    with WorkerPool(start_method="spawn") as pool:
        kept = write(pool.scratch_dir / "reference.pt", "")
        with pool.client(None, Deadline(None)) as worker:
            server = psutil.Process(worker.pids[0]).parent()
        server.terminate()
        wait_until(lambda: not is_running(server.pid))
        with pool.client(None, Deadline(None)) as worker:
            assert is_running(worker.pids[0]) and kept.exists()
    assert not kept.parent.exists()


def test_spawned_workers_do_the_same():
    request = {"config": experiment(*known("Scales")).plain, "benchmark": "train", "device": "cpu", "cache_dir": "."}
    with WorkerPool(start_method="spawn") as pool, pool.client(None, Deadline(None)) as worker:
        assert worker.call(Requests.prepare, request)["facts"]["parameters"] == 1
        assert len(worker.call(Requests.sample, count=3)["seconds"]["backward"]) == 3
    assert not is_running(worker.pids[0])
