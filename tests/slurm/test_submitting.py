import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pandas
import pytest
import torch

import bench_runner
from tests.harness import COMPARED, QUICK, clocked, wait_until, write
from tests.repository import OWN, commit, edit
from tests.slurm.jobs import (
    DETACHED,
    NET,
    SUBMIT,
    assert_complete,
    held,
    hold,
    job_ids,
    only_row,
    parquet,
    release,
    statuses,
)

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def test_one_experiment_goes_to_the_cluster_without_m_and_reproduces_there(cli, store, cluster):
    out, err = cli(*NET, "launcher=slurm")
    row = only_row(store)
    assert row.signature in out and "[1/1]" in err
    assert (row.slurm_job_id, row.slurm_partition, row.cuda_visible_devices) == (job_ids(store)[0], "gpu", None)
    out = cli("reproduce", row.signature, "hydra/launcher=submitit_slurm", "hydra.launcher.partition=short").out
    assert "new/old" in out and "The model's source is the same." in out
    assert list(parquet(store).slurm_partition) == ["gpu", "short"]
    cluster.wait_until_empty()
    assert cluster.state(row.slurm_job_id) == "COMPLETED"


def test_a_detached_sweep_is_split_at_the_array_limit_and_collected_with_nobody_attached(cli, store, cluster):
    with cluster.paused():
        out = cli(*DETACHED, "seed=range(60)", "launcher.jobs=11", "name=many").out
        assert "11 jobs" in out and len({job.partition("_")[0] for job in job_ids(store)}) == 2
        assert "queued, 0/60 done" in cli("status", "many").out
    cluster.wait_until_empty()
    assert_complete(store, 60)
    assert set(parquet(store).slurm_job_id) == set(job_ids(store))
    assert "finished, 60/60 done" in cli("status").out and "[1/" in cli("logs", "many").out


def test_jobs_that_run_at_once_record_different_gpus_within_the_parallelism(cli, store, cluster):
    hold(1, 2, 3, 4)
    cli(*DETACHED, "batch_size=1,2,3,4", "launcher.gpus_per_node=1", "launcher.array_parallelism=3", "launcher.jobs=4")
    for size in (1, 2, 3):
        held(size)
    assert "3 running, 1 pending (JobArrayTaskLimit)" in cli("status").out
    release()
    cli("status", "--follow")
    table = parquet(store)[:3]
    assert len(set(zip(table.slurm_node, table.cuda_visible_devices, strict=True))) == 3
    assert list(table.slurm_gpus) == list(table.cuda_visible_devices)


def test_two_constraints_give_each_signature_a_row_on_each(cli, store):
    out = cli(*SUBMIT, "batch_size=1,2", "launcher.constraint=red,blue", "launcher.jobs=1").out
    places = (
        parquet(store)
        .groupby("signature")
        .apply(lambda rows: set(zip(rows.slurm_constraint, rows.slurm_node, strict=True)))
    )
    assert list(places) == [{("red", "node1"), ("blue", "node2")}] * 2
    assert "constraint" in out and "red" in out and "blue" in out


def test_a_job_that_cannot_use_its_gpu_fails_and_never_measures_the_cpu(cli, store, cluster):
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    out = cli(*SUBMIT, "device=auto", code=1).out
    row = only_row(store)
    assert (row.status, row.device, row.slurm_gpus) == ("error", None, "0") and "asked for a GPU" in out
    cluster.wait_until_empty()
    assert cluster.state(row.slurm_job_id) == "FAILED"


def test_files_that_are_edited_while_the_jobs_wait_change_nothing(cli, store, cluster):
    write(
        "conf/model/mine.yaml",
        "defaults: [custom, _self_]\ntarget: build.py:build\ninput: [batch, 4]\nkwargs: {depth: 1}\n",
    )
    write("lib/layers.py", "import torch\ndef layer(width): return torch.nn.Linear(4, width, bias=False)\n")
    write("width.txt", "3")
    source = "from lib.layers import layer\ndef build(depth): return layer(depth * int(open('width.txt').read()))\n"
    write("build.py", source)
    quick = [word for word in DETACHED if not word.startswith("model")]
    with cluster.paused():
        cli("--config-dir", "conf", *quick, "model=mine")
        write("conf/model/mine.yaml", "kwargs: {depth: 2}")
        write("build.py", "raise RuntimeError('edited')")
        write("width.txt", "5")
        shutil.rmtree("lib")
    cli("status", "--follow")
    row = only_row(store)
    assert (row.parameters, row.warnings) == (12, None)
    cli("reproduce", row.signature, "--snapshot")
    assert list(parquet(store).parameters) == [12, 12]


def test_a_checkpoint_that_is_replaced_while_the_job_waits_is_refused(cli, store, cluster):
    torch.save(torch.nn.Linear(4, 2).state_dict(), "epoch=3 é.ckpt")
    with cluster.paused():
        cli(*DETACHED, "model.checkpoint=epoch=3 é.ckpt")
        torch.save(torch.nn.Linear(4, 2).state_dict(), "epoch=3 é.ckpt")
    assert "epoch=3 é.ckpt was replaced" in cli("status", "--follow", code=1).out


def test_ctrl_c_detaches_and_the_scheduler_is_asked_seldom(start, cli, store, cluster):
    spy = write("bin/squeue", f'#!/bin/sh\necho >> {Path.cwd()}/polls\nexec {shutil.which("squeue")} "$@"\n')
    spy.chmod(0o755)
    hold(1)
    command = start(*SUBMIT, env={"PATH": f"{spy.parent.absolute()}:{os.environ['PATH']}"})
    held(1)
    wait_until(lambda: len(Path("polls").read_text()) >= 3)
    times = [Path("polls").stat().st_mtime]
    wait_until(lambda: len(Path("polls").read_text()) >= 4)
    assert Path("polls").stat().st_mtime - times[0] > 5
    command.send_signal(signal.SIGINT)
    err = command.communicate()[1]
    assert "bench-runner status --follow" in err and "bench-runner cancel" in err and "Traceback" not in err
    assert cluster.state(job_ids(store)[0]) == "RUNNING"
    release()
    assert "1 ok" in cli("status", "--follow").err


def test_users_text_stays_text_and_their_options_reach_the_job(cli, cluster, monkeypatch):
    text = 'it\'s $(touch pwned) "a" `touch pwned`; #x'
    monkeypatch.setenv("SBATCH_PARTITION", "short")
    options = ["launcher.partition=gpu", "launcher.mem_gb=1.5", "+launcher.additional_parameters.nice=7"]
    setup = f"launcher.setup=['touch {Path.cwd()}/set-up']"
    cli(*SUBMIT, f"name={text}", f"output_dir=out {text}", f"launcher.comment={text}", setup, *options)
    job = cluster.run("scontrol", "show", "job", parquet_of(f"out {text}").slurm_job_id[0])
    assert all(part in job for part in (f"JobName={text}", f"Comment={text}", "Partition=gpu", "Nice=7", "=1.50G"))
    assert Path("set-up").exists() and not list(Path().rglob("pwned"))


def parquet_of(folder):
    return pandas.read_parquet(Path(folder, "results.parquet"))


def test_submitting_from_inside_an_allocation(store, cluster):
    command = [sys.executable, "-m", "bench_runner", *SUBMIT, "batch_size=1,2", "launcher.constraint=blue"]
    cluster.run("srun", "--constraint=red", "--gpus=1", "--cpus-per-task=3", "--mem=3G", *command)
    assert statuses(store) == {1: "ok", 2: "ok"}
    table = parquet(store)
    assert set(table.slurm_job_id) == set(job_ids(store)) and table.cuda_visible_devices.isna().all()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("launcher.constraint=red,green", "Invalid feature specification"),
        ("launcher.gpus_per_node=3", "sinfo"),
        ("launcher.partition=gpus", "Did you mean gpu?"),
        ("+launcher.additional_parameters.no-such=1", "no-such"),
        ("launcher.partition=short launcher.timeout_min=3", "over the 2 minutes"),
        ("output_dir=100%", "without %"),
    ],
)
def test_a_refused_submission_leaves_nothing_behind(cli, store, cluster, override, cause):
    assert cause in cli(*SUBMIT, *override.split(), code=2).err
    cluster.wait_until_empty(30)
    assert not store.sweeps() and not list(store.root.glob("xps/*/runs/*"))


def test_tune_and_compare_run_in_a_job(cli, store, cluster):
    out = cli("tune", *NET, "precision=fp32", "optimize=default", "--max-size", "2", "launcher=slurm").out
    table = parquet(store)
    assert "bench-runner reproduce" in out and set(table.slurm_job_id) == set(job_ids(store))
    assert "run that again" in cli("resume", code=2).err

    write(
        "slow/net.py",
        Path("net.py").read_text().replace("        return super", "        time.sleep(0.005)\n        return super"),
    )
    timing = [word for word in COMPARED if word.startswith("timing")]
    live = ["--live", "--b-checkout", "slow", "--fail-above", "5%", *timing, "launcher=slurm", "launcher.wait=false"]
    with cluster.paused():
        cli("compare", table.signature.iloc[0], *live, "--format", "json")
        shutil.copy("net.py", "slow/net.py")
    (line,) = json.loads(cli("status", "--follow", code=1).out)
    assert (line["verdict"], line["gate"]) == ("slower", "failed")


def test_python_bisects_and_compares_in_jobs_that_print_as_the_commands_do(cli, store):
    edit()
    good = commit()
    cli("-m", *OWN, "model.target=net.py:Net", "name=gate")
    commit()
    edit(seconds=0.005)
    slow = commit()
    assert bench_runner.bisect("gate", good, "HEAD", launcher="slurm", progress=False)["commit"] == slow
    assert f"{slow} A change" in cli("status", "--follow").out
    assert len(pandas.read_parquet(store.comparisons_path)) == 3 and len(job_ids(store)) == 1

    signature = parquet(store).signature.item()
    lines = bench_runner.compare(signature, live=True, refs=(good, slow), fail_above=0.05, launcher="slurm")
    assert (lines.gate.item(), lines.ratio.item()) == ("failed", pytest.approx(1.25, rel=1e-3))
    assert lines.comparison_id.item() == pandas.read_parquet(store.comparisons_path).comparison_id.iloc[-1]


def test_msst_takes_the_launcher(cli, store):
    pytest.importorskip("msst")
    from tests.separation.test_msst import TINY

    write("tiny.yaml", TINY)
    flags = ["--model_type", "bs_roformer", "--config_path", "tiny.yaml", "--device", "cpu"]
    assert "passed" in cli("msst", "test", *flags, "optimize=jit", "threads=1", "launcher=slurm").out
    assert set(parquet(store).slurm_job_id) == set(job_ids(store))


def test_python_tunes_in_a_job_whose_script_is_the_one_that_a_dry_run_shows(cli, store):
    launcher = ["launcher=slurm", "launcher.mem_gb=1.5", "launcher.comment=a b", "launcher.setup=hostname"]
    shown = cli(*NET, *launcher, "dry_run=true").out.splitlines()
    probes = bench_runner.tune(*NET, *launcher, precision="fp32", optimize="default", max_size=2, progress=False)
    assert probes.is_best.sum() == 1 and set(probes.slurm_job_id) == set(job_ids(store))
    (script,) = store.sweeps_dir.glob("*/slurm/1/*_submission.sh")
    written = [line for line in script.read_text().splitlines() if not line.startswith(("#SBATCH --o", "#!"))]
    assert {line for line in written if line.startswith("#SBATCH")} == {
        line for line in shown if line.startswith("#SBATCH")
    }
    assert "hostname" in written and "hostname" in shown


def test_fit_runs_its_probes_in_a_job(cli, store):
    out = cli("fit", *NET, "batch_size=64", "--max-memory=1GiB", "launcher=slurm").out
    assert "Fits in 1.00 GiB: yes" in out and set(parquet(store).slurm_job_id) == set(job_ids(store))
    (predicted,) = bench_runner.fit(*NET, "batch_size=64", "launcher=slurm", max_memory="1GiB").itertuples()
    assert predicted.fits == "yes"


def test_tune_spreads_its_candidates_over_jobs(cli, store):
    model = [*COMPARED, *clocked("SlowInFp32", seconds=0.01, mib=1, fits_up_to_mib=3), "precision=fp32,fp16,bf16"]
    out = cli("tune", *model, "--max-size", "1", "launcher=slurm").out
    typed, *screened, final = parquet(store).sort_values("position").itertuples()
    assert len({row.slurm_job_id for row in (typed, *screened, final)}) == len(job_ids(store)) == 4
    assert [row.verification for row in screened] == ["screened"] * 2 and final.verification == "passed"
    assert f"Best throughput: batch_size=1 precision={final.precision}" in out


def test_a_replay_of_a_generator_runs_from_its_snapshot(cli, store, cluster):
    write(
        "mix.py", "import torch\nnet = torch.nn.Linear(4, 4)\ncalls = lambda: (torch.ones(n, 4) for n in (1, 9, 3))\n"
    )
    model = ["model=custom", "model.target=mix.py:net", "model.example=mix.py:calls", "suite=replay"]
    cli(*QUICK, *model, "launcher=slurm")
    row = only_row(store)
    assert (row.status, row.calls) == ("ok", 3) and row.snapshot and "other calls" not in str(row.warnings)
    assert row.throughput * row.time_s == pytest.approx(13)
