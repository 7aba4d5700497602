"""A project as commit 766b866 left it: its store, with sweeps, a search and a comparison, and two exports."""

import io
import shutil
import sys
from pathlib import Path

import pandas
import pytest
import torch

import bench_runner
from bench_runner.exporting.check import check
from bench_runner.report.progress import Progress
from bench_runner.store.store import Store
from tests.compatibility.test_released_stores import decoded
from tests.exporting.folders import BRIEFLY
from tests.stored import command


@pytest.fixture
def written():
    shutil.copytree(Path(__file__).with_name("766b866"), ".", dirs_exist_ok=True)
    return {path.name: pandas.read_parquet(path) for path in Path("outputs").glob("*.parquet")}


@pytest.mark.quick
def test_the_store_opens_whole(written):
    assert len(written) == 4 and len(written["results.parquet"]) == 13
    for is_from_nothing in (False, True):
        for name in written if is_from_nothing else ():
            Path("outputs", name).unlink()
        assert not command("collect").err
        for name, table in written.items():
            today = pandas.read_parquet(f"outputs/{name}")[table.columns]
            pandas.testing.assert_frame_equal(decoded(today), decoded(table))


def test_every_command_reads_it(written):
    for name, rows in written["results.parquet"].groupby("sweep_name"):
        assert name in command("list").out and "ok" in command("status", name).out
        assert all(signature in command("show", name).out for signature in rows.signature)
        assert rows.signature.iloc[0] in command("history", rows.signature.iloc[0]).out
    assert not command("report", "--all").err


@pytest.mark.parametrize("name", ["traced", "step", "hydra"])
def test_its_signatures_keep_their_meaning(written, warm_server, name):
    before = written["results.parquet"].query("sweep_name == @name")
    moved = []
    if (before.weights == "checkpoint").all():
        moved.append("model.checkpoint=weights.pt")
    if name == "hydra":
        moved.append("model.root=.")
    again = bench_runner.reproduce(name, "workdir=.", *moved, snapshot=name != "hydra", progress=False)
    same = ["signature", "status", "parameters", "input_shape", "verification"]
    assert again[same].to_csv(index=False) == before[same].to_csv(index=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["traced", "training"])
def test_check_takes_its_exports(written, name):
    if sys.version_info[:2] != (3, 11) or torch.__version__ < "2.13":
        pytest.skip("needs the Python and the torch that the export names")
    checked = check(Path("exports", name), BRIEFLY, Progress(io.StringIO(), Store("outputs")))
    assert checked.measured.get("speedup"), checked.problem  # It is timed only once its output is right.
    assert checked.measured["relative_error"] <= 2 * checked.record.measured["relative_error"] + 1e-6
