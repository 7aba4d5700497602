"""A sweep, `fit`, `reproduce` and `export` on a script."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import bench_runner
from tests.harness import QUICK, write

SCRIPT = """
import torch
from torch import nn

def build():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 1024)
            self.checkpoint = __file__

        def forward(self, x, scale):
            return self.layer(x) * scale

    return Net().eval()

torch.manual_seed(0)
net = build()
with torch.no_grad():
    for items in (2, 8, 2, 4):
        net(torch.randn(items, 16).index_fill(1, torch.tensor([0, 1]), 1234.5), scale=2.0)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    write(tmp_path / "private_project" / "infer.py", SCRIPT)
    monkeypatch.chdir(tmp_path / "private_project")
    return [sys.executable, "infer.py"]


def test_a_sweep_replays_the_calls_and_reproduces_without_the_script_in_a_moved_store(
    script, tmp_path, cli, monkeypatch
):
    frame = bench_runner.sweep(*QUICK, script=script, output_dir=tmp_path / "first", progress=False)
    [row] = frame.itertuples()
    assert (row.model, row.benchmark, row.status, row.calls) == ("Net", "replay", "ok", 4)
    assert row.throughput * row.time_s == pytest.approx(16)

    monkeypatch.chdir(tmp_path)
    shutil.rmtree("private_project")
    shutil.move("first", "moved")
    shutil.copytree("moved", "theirs")
    again = bench_runner.reproduce(row.signature, output_dir="moved", progress=False)
    assert (list(again.signature), list(again.status)) == ([row.signature], ["ok"])

    shutil.rmtree("moved")
    from_theirs = ("reproduce", row.signature, "--from", "theirs/results.parquet", "dry_run=true")
    assert "--trust" in cli(*from_theirs, code=2).err
    assert row.signature in cli(*from_theirs, "--trust").out


def test_fit_predicts_another_batch_from_the_recorded_calls(script, cli):
    [fit] = json.loads(cli("fit", "batch_size=4096", "--format", "json", "--", *script).out)
    assert (fit["model"], fit["benchmark"], fit["batch_size"]) == ("Net", "inference", 4096)
    assert fit["predicted_bytes"] == pytest.approx(2 * 4096 * 1024 * 4, rel=0.05)


@pytest.mark.slow
def test_an_export_holds_no_recorded_call_and_no_path(script, warm_server, tmp_path):
    frame = bench_runner.sweep(*QUICK, script=script, progress=False)
    bench_runner.export(frame.signature[0], tmp_path / "fast", "timing.budget_s=0.2", progress=False)
    private = (b"private_project", b".recording", b"\x00\x50\x9a\x44" * 2)  # The last is 1234.5, twice.
    assert all(text in _contents(Path("outputs")) for text in private)
    exported = _contents(tmp_path / "fast")
    assert [text for text in private if text in exported] == []


def _contents(folder):
    parts = []
    for file in filter(Path.is_file, folder.rglob("*")):
        parts.append(file.read_bytes())
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                parts += map(archive.read, archive.namelist())
    return b"".join(parts)
