"""What is meant to be shared holds no secret."""

import stat
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest

import bench_runner
from bench_runner.report.html.page import shareable_command
from bench_runner.store.rows import without_shell_lines
from tests.exporting.folders import BRIEFLY
from tests.harness import QUICK, experiment, known, write
from tests.repository import git

SECRET = "hf_0123456789abcdef"
NET = f"""
import torch
def build(token, url):
    assert token == {SECRET[:3]!r} + {SECRET[3:]!r} and url == "https://" + token + "@example.invalid"
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)
"""
KWARGS = {"token": "${oc.env:HUB_TOKEN}", "url": "https://${oc.env:HUB_TOKEN}@example.invalid"}
CUSTOM = ["model=custom", "model.target=net.py:build", *(f"+model.kwargs.{k}='{v}'" for k, v in KWARGS.items())]


def files_with(text, *folders):
    def contents(file):
        if file.suffix == ".parquet":
            return pandas.read_parquet(file).to_csv().encode()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                return b"".join(map(archive.read, archive.namelist()))
        return file.read_bytes()

    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [str(file) for file in files if text.encode() in contents(file)]


@pytest.mark.slow
@pytest.mark.parametrize("model", [CUSTOM, ["model=hydra", "model.config=project/net.yaml"]], ids=["ours", "theirs"])
def test_an_environment_variable_stays_a_reference(start, monkeypatch, model):
    def cli(*words, code=0):
        process = start(*words)
        out, err = process.communicate()
        assert process.returncode == code, err
        return SimpleNamespace(out=out, err=err)

    write("net.py", NET)
    write("project/net.yaml", "_target_: net.build\n" + "".join(f"{k}: {v}\n" for k, v in KWARGS.items()))
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    cli(*QUICK, *model, "model.input=[batch,4]", "suite=inference")
    signature = bench_runner.load().signature[0]
    cli("export", signature, "--out", "shared/out", *BRIEFLY)
    cli("report", "--out", "shared/report.html")
    write("shared/table.csv", cli("show", "--format", "csv").out)
    cli("reproduce", signature)
    assert files_with(SECRET, "outputs", "shared") == [] and files_with("oc.env:HUB_TOKEN", "outputs")
    monkeypatch.delenv("HUB_TOKEN")
    assert "HUB_TOKEN" in cli("reproduce", signature, code=1).err


@pytest.mark.quick
def test_a_variable_that_picks_the_model_enters_the_signature(monkeypatch):
    def signature(name, value):
        monkeypatch.setenv(name, value)
        return experiment(*known("Scales"), f"+model.kwargs.own='${{oc.env:{name}}}'").signature

    assert signature("FLAVOUR", "small") != signature("FLAVOUR", "large")
    assert signature("API_KEY", "one-of-them") == signature("API_KEY", "another-one")


@pytest.mark.quick
def test_shell_lines_stay_out_of_tables_and_reports():
    setup = f'launcher.setup=["export TOKEN={SECRET}"]'
    assert SECRET not in repr(without_shell_lines(experiment(*known("Scales"), "launcher=slurm", setup).plain))
    assert shareable_command(f"bench-runner -m '{setup}' seed=1") == "bench-runner -m launcher.setup=... seed=1"


def test_a_snapshot_holds_a_private_file_only_if_the_model_uses_it(sweep, store):
    git("init")
    write(".gitignore", "secrets.py\nlocal_sizes.py\n")
    write("token.txt", SECRET)
    write("secrets.py", f"TOKEN = {SECRET!r}").chmod(0o600)
    write("local_sizes.py", "WIDTH = 2").chmod(0o640)
    write("net.py", "import torch, local_sizes\ndef build(): return torch.nn.Linear(4, local_sizes.WIDTH)")
    sweep(*known("Scales"), "model.target=net.py:build", "suite=inference")
    (snapshot,) = store.snapshots_dir.glob("*.zip")
    assert files_with(SECRET, store.root) == [] and files_with("WIDTH = 2", store.root) == [str(snapshot)]
    assert not stat.S_IMODE(snapshot.stat().st_mode) & 0o007
    assert "outputs" not in git("status", "--porcelain", "-uall").replace("outputs/.gitignore", "")
