"""No command replaces or deletes a file that is the user's, or the only copy."""

import shutil
from pathlib import Path

import pandas
import pytest

import bench_runner
from tests.harness import QUICK, known, write

SCALES = [*QUICK, *known("Scales"), "suite=inference"]


def test_the_table_outlives_its_records(cli):
    cli(*SCALES)
    before = Path("outputs/results.parquet").read_bytes()
    shutil.rmtree("outputs/xps")
    assert "only copy" in cli("collect", code=1).err and Path("outputs/results.parquet").read_bytes() == before


def test_rows_whose_records_are_gone_are_kept_aside(cli):
    cli("-m", *SCALES, "batch_size=1,2")
    shutil.rmtree(f"outputs/xps/{bench_runner.load().signature[0]}")
    assert "It is kept as" in " ".join(cli("collect").err.split())
    (kept,) = Path("outputs").glob("results.parquet.kept-*")
    assert list(pandas.read_parquet(kept).status) == ["ok", "ok"]


@pytest.mark.parametrize("command", ["report", "history"])
def test_only_our_own_pages_are_replaced(cli, command):
    cli(*SCALES)
    words = [command, bench_runner.load().signature[0], "--out"]
    for name, cause in (("net.py", "must end in .html"), ("index.html", "no report of ours")):
        write(name, "mine")
        assert cause in " ".join(cli(*words, name, code=2).err.split()) and Path(name).read_text() == "mine"
    cli(*words, "page.html"), cli(*words, "page.html")


def test_what_a_model_writes_in_a_snapshot_is_kept(cli):
    writes = "pathlib.Path(__file__).with_name('notes.out').write_text('kept')"
    write("project/net.py", f"import pathlib, torch\ndef build():\n    {writes}\n    return torch.nn.Linear(4, 1)")
    cli(*SCALES, "model.target=project/net.py:build")
    Path("project/notes.out").unlink()
    cli("reproduce", bench_runner.load().signature[0], "--snapshot")
    (kept,) = Path("outputs/xps").rglob("notes.out")
    assert kept.read_text() == "kept"
