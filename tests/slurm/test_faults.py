import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from bench_runner.store.submission import submissions_of
from tests.cluster import started
from tests.harness import is_running, wait_until
from tests.slurm.jobs import (
    DETACHED,
    SUBMIT,
    assert_complete,
    held,
    hold,
    job_ids,
    parquet,
    release,
    statuses,
    write_model,
)

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

ONE_JOB = ["batch_size=1,2,3", "launcher.jobs=1"]


def supervisor_of(worker):
    return psutil.Process(worker).parent().parent()


def test_killed_cancelled_and_requeued_jobs_are_completed_by_resume(cli, store, cluster):
    """Each of four jobs has finished one experiment, and meets another fate in its second."""
    hold(5, 6, 7, 8)
    cli(*DETACHED, "batch_size=range(1,9)", "launcher.jobs=4")
    workers = [held(size) for size in (5, 6, 7, 8)]
    _, cancelled, requeued, _ = job_ids(store)
    supervisor_of(workers[0]).kill()
    cluster.run("scancel", cancelled)
    cluster.run("scontrol", "requeue", requeued)
    wait_until(lambda: list(statuses(store).values()).count("cancelled") == 2, pause_s=1)
    assert statuses(store) == dict.fromkeys((1, 2, 3, 4), "ok") | {5: "cancelled", 6: "cancelled"}
    assert not any(map(is_running, workers[:3]))
    out = cli("status").out
    assert "It was killed" in out and f"Job {cancelled}: It was cancelled." in out

    write_model(width=9)
    cli("resume")
    assert "still queued" in cli("resume").out
    _, again = submissions_of(store.latest_sweep())
    assert sorted(assignment.position for job in again.jobs for assignment in job.assignments) == [4, 5]
    release()
    cluster.wait_until_empty()
    assert_complete(store, 8)
    assert set(parquet(store).parameters) == {10} and parquet(store).slurm_restarts.iloc[6] == 1


def test_the_time_limit_requeues_and_goes_on_from_the_interrupted_experiment(cli, store, cluster):
    hold(2)
    cli(*DETACHED, *ONE_JOB, "launcher.timeout_min=1", "launcher.signal_delay_s=120")
    worker = held(2)
    wait_until(lambda: not is_running(worker), 120)
    assert statuses(store) == {1: "ok"}
    release()
    cli("status", "--follow")
    assert_complete(store, 3)
    assert list(parquet(store).slurm_restarts) == [0, 1, 1]
    assert "reached its time limit of 1 minute" in cli("logs", store.latest_sweep().id).out


def test_requeues_are_bounded_and_resume_takes_other_launcher_settings(cli, store, cluster):
    hold(2)
    cli(*DETACHED, *ONE_JOB, "launcher.max_num_timeout=1")
    for _ in range(2):
        held(2)
        cluster.run("scancel", "--signal=USR2", job_ids(store)[0])
    assert "allows no further requeue" in cli("status", "--follow", code=1).err
    assert list(parquet(store).status) == ["ok", "cancelled", "cancelled"]
    release()
    cli("resume", "launcher.partition=short", "launcher.wait=true")
    assert_complete(store, 3)
    assert list(parquet(store).slurm_partition) == ["gpu", "short", "short"]


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_sites_own_signal_requeues_and_scancel_does_not(cli, store, cluster, monkeypatch, name):
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", name)
    hold(2)
    cli(*DETACHED, *ONE_JOB)
    held(2)
    cluster.run("scancel", f"--signal={name}", job_ids(store)[0])
    held(2)
    cluster.run("scancel", job_ids(store)[0])
    assert "It was cancelled." in cli("status", "--follow", code=1).err
    assert list(parquet(store).status) == ["ok", "cancelled", "cancelled"]


def test_a_job_without_scontrol_says_why_it_was_not_requeued(cli, store, cluster):
    hold(2)
    cli(*DETACHED, *ONE_JOB, f"launcher.python='env PATH={Path.cwd()} {sys.executable} -P'")
    held(2)
    assert "cannot be requeued at its time limit" in cli("logs", store.latest_sweep().id).out
    cluster.run("scancel", "--signal=USR2", job_ids(store)[0])
    assert "could not be requeued: scontrol is not on the PATH" in cli("status", "--follow", code=1).err
    assert list(parquet(store).status) == ["ok", "cancelled", "cancelled"]


@pytest.mark.parametrize("partition", ["gpu", "spot"], ids=["requeued_by_slurm", "cancelled_by_slurm"])
def test_a_preempted_job_goes_on(cli, store, cluster, partition):
    hold(2)
    cli(*DETACHED, *ONE_JOB, f"launcher.partition={partition}", "launcher.constraint=red")
    worker = held(2)
    cluster.run("srun", "--partition=urgent", "--nodelist=node1", "--cpus-per-task=4", "true")
    assert not is_running(worker)
    hold(3)
    Path("hold-2").unlink()
    held(3)
    cluster.run("scancel", job_ids(store)[0])  # which the earlier preemption must not turn into a requeue
    cli("status", "--follow", code=1)
    table = parquet(store)
    assert list(table.status) == ["ok", "ok", "cancelled"] and list(table.slurm_restarts[:2] > 0) == [False, True]


def test_a_dead_nodes_job_goes_on_on_another(cli, store, cluster):
    hold(2)
    cli(*DETACHED, *ONE_JOB)
    worker = held(2)
    node = cluster.run("squeue", "-h", "-j", job_ids(store)[0], "-o", "%N").strip()
    job = job_ids(store)[0]
    steps = [
        process
        for process in psutil.process_iter(["cmdline"])
        if " ".join(process.info["cmdline"] or ()).startswith(f"slurmstepd: [{job}.")
    ]
    of_job = [
        step
        for step in steps
        if Path(step.cwd()).is_relative_to(cluster.folder) or psutil.Process(worker) in step.children(True)
    ]
    doomed = [
        psutil.Process(cluster.daemon(node)),
        *of_job,
        *(child for step in of_job for child in step.children(True)),
    ]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # all at once, as a power cut would
        for process in doomed:
            if process.is_running():
                process.send_signal(number)
    release()
    # What the controller does by itself after five minutes of silence.
    cluster.run("scontrol", "update", f"nodename={node}", "state=down", "reason=silent")
    cli("status", "--follow")
    assert_complete(store, 3)
    assert list(parquet(store).slurm_node == node) == [True, False, False]


def test_cancel_stops_the_jobs_and_resume_can_finish_here(cli, store, cluster):
    hold(1)
    cli(*DETACHED, "batch_size=1,2,3", "launcher.jobs=3", "launcher.array_parallelism=1")
    worker = held(1)
    assert "was cancelled: 3 cancelled" in cli("cancel").out
    assert not is_running(worker) and not cluster.jobs() and set(parquet(store).status) == {"cancelled"}
    release()
    cli("resume", "launcher=local")
    assert_complete(store, 3)


def test_failed_experiments_fail_their_job_and_are_retried_on_request(cli, store, cluster):
    Path("fail-2").touch()
    assert "told to fail" in cli(*SUBMIT, *ONE_JOB, code=1).out
    cluster.wait_until_empty()
    assert cluster.state(job_ids(store)[0]) == "FAILED"
    Path("fail-2").unlink()
    cli("resume", code=1)
    assert len(submissions_of(store.latest_sweep())) == 1
    assert "[1/1]" in cli("resume", "--retry").err
    assert [run.rpartition(".")[2] for run in parquet(store).run_id] == ["1", "2", "1"]


def test_fail_fast_stops_the_other_jobs_too(cli, store):
    Path("fail-1").touch()
    hold(2)
    cli(*SUBMIT, "batch_size=1,2,3", "launcher.jobs=2", "fail_fast=true", code=1)
    assert statuses(store) == {1: "error", 2: "cancelled", 3: "cancelled"}


def test_a_job_whose_setup_fails_names_its_log(cli):
    err = cli(*SUBMIT, "launcher.setup=['echo no such module','exit 3']", code=1).err
    assert "could not start" in err and "no such module" in Path(err.partition("log: ")[2].split()[0]).read_text()


def test_resume_finishes_a_sweep_whose_jobs_call_a_function_that_is_gone(cli, store, cluster):
    """That is the fate of jobs that another release has queued."""
    with cluster.paused():
        cli(*DETACHED, *ONE_JOB)
        pickles = list(store.sweeps_dir.glob("*/slurm/1/*_submitted.pkl"))
        assert len(pickles) == 2  # the sweep's job and the collecting one
        for file in pickles:
            file.write_bytes(b"cbench_runner.launch.slurm.node\nrun_sweep_job\n.")
    cli("status", "--follow", code=1)
    assert statuses(store) == dict.fromkeys((1, 2, 3), "cancelled")
    cli("resume", "launcher.wait=true")
    assert_complete(store, 3)


def test_a_killed_job_on_a_cluster_without_accounting(cli, start, store, monkeypatch):
    with started(accounting=0, port=16827, name="bare") as bare:
        with monkeypatch.context() as patch:
            patch.setenv("SLURM_CONF", bare.conf)
            hold(2)
            command = start(*SUBMIT, *ONE_JOB)
            worker = held(2)
        assert "on the cluster bare" in cli("resume", code=2).err  # asked on the other cluster
        monkeypatch.setenv("SLURM_CONF", bare.conf)
        supervisor_of(worker).kill()
        assert "bench-runner resume" in command.communicate(timeout=90)[1] and command.returncode == 1
        bare.wait_until_empty()
        assert list(parquet(store).status) == ["ok", "cancelled", "cancelled"]
        release()
        cli("resume")
        assert_complete(store, 3)


def test_a_silent_controller_makes_no_job_count_as_lost(cli, store, cluster):
    hold(2)
    cli(*DETACHED, *ONE_JOB)
    held(2)
    controller = cluster.daemon("slurmctld")
    os.kill(controller, signal.SIGTERM)
    wait_until(lambda: not is_running(controller))
    assert "Cannot tell which jobs" in cli("resume", code=2).err
    cluster.revive()
    release()
    cli("status", "--follow")
    assert_complete(store, 3)
