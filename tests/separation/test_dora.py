import json
import os
import shutil
import tarfile
from pathlib import Path

import pandas
import pytest
import torch
from omegaconf import OmegaConf

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.models.sources.build import build_model
from tests.harness import QUICK, SHARED_DATA, column, config_of, expected_rows, experiment, needs_shared_data, write

demucs = pytest.importorskip("demucs")

REAL = ["model=dora", f"model.root={SHARED_DATA / 'demucs'}"]
CONF = """\
defaults: [_self_, {override hydra/job_logging: colorlog}]
dset: {sources: [a, b], channels: 1, samplerate: 8000, segment: 3, shift: 1}
model: demucs
demucs: {channels: 4, depth: 2}
htdemucs: {channels: 8, t_layers: 0}
optim: {optim: adam, lr: 3e-4, loss: mse}
dora: {dir: outputs, exclude: []}
"""


@pytest.fixture
def checkout():
    """Dora's signature of the experiment with no overrides is that of an empty list."""
    write("repo/conf/config.yaml", CONF)
    write("repo/outputs/xps/97d170e1/.argv.json", "[]")
    return ["model=dora", "model.root=repo", "model.sig=97d170e1"]


@pytest.mark.parametrize("expected", expected_rows("demucs"))
@pytest.mark.slow
def test_real_experiments(expected):
    overrides = [*REAL, f"model.sig={expected['signature']}"]
    assert plan_sweep(overrides).warnings == ()
    config = config_of(*overrides).model
    module = build_model(config).module
    assert config.dora_signature == expected["signature"] and type(module).__name__ == expected["class"]
    assert sum(p.numel() for p in module.parameters()) == int(expected["parameters"])


@needs_shared_data
@pytest.mark.slow
def test_overrides_give_doras_own_new_signature():
    config = config_of(*REAL, "model.sig=81de367c", 'model.overrides=["hdemucs.channels=32"]').model
    assert config.dora_signature == "2db45dc4"
    assert sum(p.numel() for p in build_model(config).module.parameters()) == 37_197_552


@needs_shared_data
@pytest.mark.slow
def test_a_real_experiment_runs_every_benchmark(sweep):
    short = ["chunk_size=0.25s", "suite.track.length=0.3s", "suite.track.shifts=0", "timing.iterations=1"]
    rows = sweep(*REAL, "model.sig=81de367c", *short, "suite=[inference,train,track]", "threads=auto")
    assert column(rows, "status") == ["ok"] * 3, column(rows, "error")


def test_it_reproduces_without_the_checkout(checkout, cli):
    cli(*QUICK, *checkout)
    first = pandas.read_parquet("outputs/results.parquet")
    assert first.chunk_size.tolist() == ["12s", "2s"]  # four training segments, and one less the shift
    config = json.loads(first.config[0])
    assert (config["model"]["loss"], config["suite"]["train"]["lr"]) == ("mse", 3e-4)
    shutil.rmtree("repo")
    cli("reproduce", first.signature[0])
    assert pandas.read_parquet("outputs/results.parquet").signature.nunique() == 1


@pytest.mark.quick
def test_with_use_train_segment_the_segment_is_a_shifted_training_batch(checkout):
    assert build_model(config_of(*checkout, 'model.overrides=["model=htdemucs"]').model).default_chunk.spelling == "2s"


@pytest.mark.quick
def test_a_changed_config_is_warned_of(checkout):
    assert plan_sweep(checkout).warnings == ()
    write("repo/outputs/xps/955717e8/.argv.json", '["demucs.depth=2"]')  # once an override, now the default
    (warning,) = plan_sweep([*checkout, "model.sig=955717e8"]).warnings
    assert "955717e8 the Dora signature 97d170e1" in warning


@pytest.mark.quick
def test_the_experiments_own_weights_are_loaded(checkout):
    state = build_model(config_of(*checkout).model).module.state_dict()
    best = {key: torch.ones_like(value) for key, value in state.items()}
    saved = {"state": state, "best_state": best, "args": OmegaConf.create({"seed": 1})}
    torch.save(saved, "repo/outputs/xps/97d170e1/checkpoint.th")
    assert all(p.eq(1).all() for p in build_model(config_of(*checkout).model).module.parameters())
    plan = plan_sweep([*checkout, 'model.overrides=["demucs.channels=8"]'])
    assert plan.experiments[0].plain["model"]["checkpoint"] is None and "has no weights" in plan.warnings[0]


def test_the_checkouts_own_code_is_used(checkout, sweep):
    write("repo/demucs/__init__.py", "")
    init = "super().__init__(1, 1, 1); self.audio_channels, self.samplerate, self.segment = 1, 8, 1"
    write("repo/demucs/demucs.py", f"import torch\nclass Demucs(torch.nn.Conv1d):\n  def __init__(self, **_): {init}")
    assert sweep(*checkout, "suite=inference")[0]["parameters"] == 2


def copy_the_package(first_lines):
    """Makes the checkout a full one, whose Demucs has other first lines."""
    shutil.copytree(Path(demucs.__file__).parent, "repo/demucs", ignore=shutil.ignore_patterns("__pycache__"))
    write("repo/demucs/demucs.py", first_lines + "\n" + Path("repo/demucs/demucs.py").read_text())


@pytest.mark.parametrize("workdir", [".", "repo"])
def test_the_package_stands_in_for_a_checkout_that_lacks_libraries(checkout, sweep, monkeypatch, workdir):
    parameters = sum(p.numel() for p in build_model(config_of(*checkout).model).module.parameters())
    copy_the_package("from absent_filters.wiener import wiener\nfrom .logs import fatal")
    write("repo/demucs/logs.py", "from absent_logs import fatal")
    root = Path("repo").absolute()
    monkeypatch.chdir(workdir)
    (row,) = sweep(*checkout, f"model.root={root}", "suite=inference", "chunk_size=1s")
    assert (row["status"], row["parameters"]) == ("ok", parameters), row["error"]
    assert "stands in for the checkout's, which is the same" in row["warnings"]
    assert "pip install absent-filters absent-logs" in row["warnings"]


@pytest.mark.parametrize(
    ("first_lines", "overrides", "message"),
    [
        ("from .absent import x", "[]", "No module named 'demucs.absent'"),
        ("import absent_filters\nGAIN = 2", "[]", "its demucs.py is another"),
        ("1 / 0", "[]", "ZeroDivisionError"),
        ("import absent_filters", "['+demucs.my_option=1']", "Run: pip install absent-filters"),
    ],
)
def test_the_package_hides_no_mistake_and_no_new_argument(checkout, sweep, first_lines, overrides, message):
    copy_the_package(first_lines)
    (row,) = sweep(*checkout, f"model.overrides={overrides}", "suite=inference")
    assert row["status"] == "error" and message in row["error"]


@pytest.mark.skipif("DEMUCS_CLONE" not in os.environ, reason="set DEMUCS_CLONE to a clone of facebookresearch/demucs")
@pytest.mark.slow
def test_a_full_clone(sweep):
    shutil.copytree(os.environ["DEMUCS_CLONE"], "clone", ignore=shutil.ignore_patterns(".git", "outputs"))
    with tarfile.open("clone/outputs.tar.gz") as archive:
        archive.extractall("clone", filter="data")
    short = ["suite=inference", "chunk_size=0.25s", "timing.iterations=1"]
    rows = sweep("model=dora", "model.root=clone", "model.sig=81de367c,9357e12e", *short)
    assert column(rows, "parameters") == [83_607_872, 88_984_040], column(rows, "error")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.sig=97d170e2", "Did you mean 97d170e1"),
        ("model.root=.", "not a checkout"),
        ("model.overrides=['x=1']", "'x'"),
    ],
)
@pytest.mark.quick
def test_mistakes(checkout, override, message):
    with pytest.raises(UsageError, match=message):
        experiment(*checkout, override)
    assert not Path("outputs").exists()
