import json
import re
import shutil
import subprocess
from pathlib import Path

import pandas
import pytest

from bench_runner.config.compose import composer
from bench_runner.run.originals import Original
from tests.harness import QUICK, experiment, known, write

TINY = [*QUICK, "suite=inference", "model=waveunet", "model.width=2", "model.depth=2", "chunk_size=256"]
NET = "import torch\nfrom blocks import SIZE\ndef build():\n    return torch.nn.Linear(4, SIZE)\n"
OWN = [*QUICK, "suite=inference", "model=custom", "model.target=my/net.py:build", "model.input=[batch,4]"]


def results(folder="outputs"):
    return pandas.read_parquet(f"{folder}/results.parquet")


def make_project(folder):
    write(f"{folder}/my/net.py", NET)
    write(f"{folder}/my/blocks.py", "SIZE = 2\n")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m net"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)


def test_a_signature_from_a_dry_run_runs(cli):
    (signature,) = re.findall(r"\b[0-9a-f]{12}\b", cli(*TINY, "dry_run=true").out)
    assert not Path("outputs/sweeps").exists()
    assert "no earlier figures" in cli("reproduce", signature[:6]).out
    assert results()[["signature", "status"]].values.tolist() == [[signature, "ok"]]


def test_the_stored_experiment_runs_whatever_conf_says_today(cli, monkeypatch):
    cli(*TINY)
    edited = Path(shutil.copytree(composer.shipped_conf(), "conf")).absolute()
    write(edited / "config.yaml", (edited / "config.yaml").read_text().replace("batch_size: 1", "batch_size: 9"))
    write(edited / "model/waveunet.yaml", "source: waveunet\nlstm_layers: 0\n")
    monkeypatch.setattr(composer, "shipped_conf", lambda: edited)
    assert experiment(*TINY).signature != results().signature[0]

    out = cli("reproduce", results().signature[0]).out
    old, new = results()[["signature", "batch_size", "parameters", "peak_memory_bytes", "samples"]].values.tolist()
    assert old == new
    assert re.search(r"old time +new time", out) and "environment is the same" in out and "source is the same" in out


def test_overrides_derive_a_new_experiment(cli):
    cli(*TINY)
    out = cli("reproduce", results().signature[0], "precision=bf16", "model.width=3").out
    old, new = results().signature
    assert new == experiment(*TINY, "precision=bf16", "model.width=3").signature
    assert f"{new} is derived from {old}: precision fp32 -> bf16, model.width 2 -> 3" in out
    assert "Did you mean seed" in cli("reproduce", old, "sead=1", code=2).err
    assert "add -m" in cli("reproduce", old, "seed=1,2", code=2).err


def test_a_whole_sweep_by_name(cli):
    cli("-m", *TINY, "batch_size=1,2", "name=955717e8")
    cli("reproduce", "955717e8")
    table = results()
    assert table.signature[:2].tolist() == table.signature[2:].tolist() and table.sweep_id.nunique() == 2


def test_an_edited_neighbour_keeps_the_signature_and_is_named(cli, monkeypatch, tmp_path):
    make_project("project")
    monkeypatch.chdir("project")
    cli(*OWN, f"output_dir={tmp_path}/outputs")
    write("my/blocks.py", "SIZE = 3\n")
    monkeypatch.chdir(tmp_path)
    out = cli("reproduce", results().signature[0]).out
    assert "source changed: blocks" in out and "git_dirty false -> true" in out
    assert results().signature.nunique() == 1 and results().parameters.tolist() == [10, 15]


@pytest.mark.quick
@pytest.mark.parametrize(("ran_on", "expected"), [("cuda:3", "cuda"), ("cpu", "cpu"), (None, "auto")])
def test_it_runs_on_the_same_kind_of_device(ran_on, expected):
    assert Original(experiment().plain, [{"device": ran_on}]).replayed["device"] == expected


def test_a_colleagues_file_of_our_own_models_needs_no_trust(cli):
    cli("-m", *TINY, "batch_size=1,2", "output_dir=theirs")
    theirs = results("theirs")
    theirs.assign(torch_version="2.9.1")[theirs.batch_size == 2].to_parquet("filtered.parquet")
    assert "torch_version 2.9.1 ->" in cli("reproduce", theirs.signature[1][:6], "--from", "filtered.parquet").out
    assert results().signature.tolist() == [theirs.signature[1]] and len(results("theirs")) == 2


def test_a_colleagues_code_is_shown_and_needs_trust(cli, monkeypatch, tmp_path):
    make_project("theirs")
    monkeypatch.chdir("theirs")
    cli(*OWN)
    signature = results().signature[0]
    monkeypatch.chdir((tmp_path / "theirs").rename(tmp_path / "ours"))
    Path("outputs").rename("sent")

    command = ["reproduce", signature, "--from", "sent/results.parquet"]
    for extra in ([], ["dry_run=true"]):
        err = cli(*command, *extra, code=2).err
        assert "my/net.py:build" in err and "--trust" in err and not Path("outputs").exists()
    cli(*command, "--trust")
    assert results().signature.tolist() == [signature]


def test_a_file_that_is_not_what_it_says(cli):
    cli(*TINY)
    table = results()
    table.assign(config=json.dumps(json.loads(table.config[0]) | {"seed": 5})).to_parquet("edited.parquet")
    table[["time_s"]].to_parquet("other.parquet")
    Path("cut.parquet").write_bytes(Path("outputs/results.parquet").read_bytes()[:900])
    messages = {"edited": "does not give that signature", "other": "no signature column", "cut": "cut short"}
    for name, message in (messages | {"absent": "does not exist"}).items():
        assert message in cli("reproduce", "--from", f"{name}.parquet", code=2).err


def test_an_edited_stored_config_is_not_passed_off_as_the_original(cli):
    cli(*QUICK, *known("Scales"), "suite=inference")
    (path,) = Path("outputs/xps").glob("*/config.yaml")
    write(path, path.read_text().replace("batch_size: 1", "batch_size: 2"))
    assert str(path) in cli("reproduce", path.parent.name).err
    assert results().batch_size.tolist() == [1, 1]
