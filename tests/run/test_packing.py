"""What would be submitted. These need no cluster."""

import pytest

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.run.slurm.packing import pack
from bench_runner.store.task import tasks_of
from tests.harness import QUICK, config_of, experiment, known, write


@pytest.fixture(autouse=True)
def without_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")


def packed(store, *overrides, warnings=None):
    plan = plan_sweep(["launcher=slurm", *overrides])
    return pack(store, tasks_of(plan.experiments), (warnings if warnings is not None else []).append)


@pytest.mark.quick
def test_groups_stay_whole_and_jobs_fit_their_time_limit(store):
    (array,) = packed(store, "batch_size=range(1,41)", "precision=fp32,amp_bf16", "optimize=default,compile")
    tasks = [task for load in array.loads for task in load.tasks]
    assert sorted(task.position for task in tasks) == list(range(160))
    assert sum(len({task.experiment.plain["batch_size"] for task in load.tasks}) for load in array.loads) == 40
    assert 8 < len(array.loads) < 40 and all(load.estimate_s < 3600 for load in array.loads)


@pytest.mark.quick
def test_a_group_that_may_not_fit_is_warned_of(store):
    warnings = []
    packed(store, "optimize=default,compile", "launcher.timeout_min=2", warnings=warnings)
    assert "launcher.timeout_min is 2" in warnings[0]


def test_several_arrays_keep_to_the_parallelism_together(store):
    arrays = packed(store, "seed=range(1002)", "launcher.jobs=1002", "launcher.array_parallelism=4")
    assert [(len(array.loads), array.waits_for_previous) for array in arrays] == [(1001, False), (1, True)]


def test_an_earlier_run_gives_the_estimate(store, sweep):
    rows = sweep(*known("Scales"))
    (array,) = packed(store, *QUICK, *known("Scales"))
    assert array.loads[0].estimate_s == sum(row["elapsed_s"] for row in rows)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("overrides", "gpus"),
    [
        ("", 1),
        ("device=cpu", 0),
        ("device=cpu launcher.gpus_per_node=1", 1),
        ("launcher.gpus_per_node=0", 0),
        ("launcher.gres=gpu:a100:2,scratch:10G", 2),
        ("launcher.gres=scratch:10G", 1),
        ("+launcher.additional_parameters.gpus=a100:4", 4),
    ],
)
def test_a_job_asks_for_one_gpu_unless_told_otherwise(store, overrides, gpus):
    (array,) = packed(store, *overrides.split())
    assert array.launcher.gpus == gpus


def test_a_dry_run_shows_the_jobs_the_script_and_the_gpu_hours(cli, store):
    keys = ["partition=gpu", "account=0123", "qos=long", "constraint=a100|h100", "mem_gb=8", "exclude=n[1,3]"]
    setup = "launcher.setup=['module load cuda']"
    out = cli(
        "-m", "batch_size=1,2", "threads=6", "launcher=slurm", *(f"launcher.{k}" for k in keys), setup, "dry_run=true"
    ).out
    options = ["partition=gpu", "account=0123", "qos=long", "constraint='a100|h100'", "mem=8192M", "exclude='n[1,3]'"]
    for option in (*options, "array=0-1%2", "gpus-per-node=1", "cpus-per-task=6", "time=60"):
        assert f"\n#SBATCH --{option}\n" in out
    # Two experiments of two benchmarks, each guessed at 10 s of steps and 6 processes of 3 s.
    assert "\nmodule load cuda\n" in out and f"2 jobs: about {4 * 28 / 3600:.4f} GPU hours" in out
    assert not store.sweeps()


def test_the_script_asks_for_the_sites_own_signal(cli, monkeypatch):
    assert "\n#SBATCH --signal=USR2@10\n" in cli("launcher=slurm", "dry_run=true").out
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "USR1")
    out = cli("launcher=slurm", "dry_run=true").out
    assert "\n#SBATCH --signal=USR1@10\n" in out and "\nexport SUBMITIT_PREEMPT_SIGNAL=USR1\n" in out
    for name in ("SIGUSR1", "KILL", ""):
        monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", name)
        assert f"SUBMITIT_PREEMPT_SIGNAL={name} is no signal" in cli("launcher=slurm", code=2).err


@pytest.mark.quick
def test_hydras_names_mean_the_same_also_in_a_file(tmp_path):
    expected = config_of("launcher=slurm", "launcher.partition=gpu", "launcher.timeout_min=5")
    assert (
        config_of("hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu", "hydra.launcher.timeout_min=5")
        == expected
    )
    text = "defaults: [config, _self_, override hydra/launcher: submitit_slurm]\n"
    write("conf/lab.yaml", text + "hydra: {launcher: {partition: gpu, timeout_min: 5, name: '${hydra.job.name}'}}")
    from_file = experiment(config_dirs=[tmp_path / "conf"], config_name="lab")
    assert from_file.plain["launcher"] == expected.plain()["launcher"] and from_file.signature == experiment().signature


@pytest.mark.quick
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher.partition=gpu"], "add launcher=slurm"),
        (["launcher=slurm", "launcher.partiton=gpu"], "Did you mean launcher.partition?"),
        (["launcher=slurm", "launcher.comment=a\nrm -rf x"], "one line"),
        (["launcher=slurm", "+launcher.additional_parameters.time=5"], "Use launcher.timeout_min"),
        (["launcher=local,slurm"], "takes one value"),
        (["hydra/launcher=joblib"], "submitit_slurm"),
    ],
)
def test_wrong_launcher_settings(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_sweep(overrides)


def test_submitting_without_slurm_says_so(cli, store):
    assert "Run it on a login node" in cli("launcher=slurm", code=2).err and not store.root.exists()
