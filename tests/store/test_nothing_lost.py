"""No command replaces or deletes a file that is the user's, or the only copy."""

import shutil
from pathlib import Path

import pandas
import pytest

import bench_runner
from tests.harness import QUICK, known, write
from tests.stored import command, store_sweep

SCALES = [*known("Scales"), "suite=inference"]


@pytest.mark.quick
def test_the_table_outlives_its_records():
    store_sweep(*SCALES)
    before = Path("outputs/results.parquet").read_bytes()
    shutil.rmtree("outputs/xps")
    assert "only copy" in command("collect", code=1).err and Path("outputs/results.parquet").read_bytes() == before


@pytest.mark.quick
def test_rows_whose_records_are_gone_are_kept_aside():
    store_sweep(*SCALES, "batch_size=1,2")
    shutil.rmtree(f"outputs/xps/{bench_runner.load().signature[0]}")
    assert "It is kept as" in " ".join(command("collect").err.split())
    (kept,) = Path("outputs").glob("results.parquet.kept-*")
    assert list(pandas.read_parquet(kept).status) == ["ok", "ok"]


@pytest.mark.quick
def test_they_are_also_kept_when_a_new_swept_key_rebuilds_the_table():
    store_sweep(*SCALES, "batch_size=1,2")
    shutil.rmtree(f"outputs/xps/{bench_runner.load().signature[0]}")
    store_sweep(*SCALES, "+model.kwargs.width=1,2")
    (kept,) = Path("outputs").glob("results.parquet.kept-*")
    assert list(pandas.read_parquet(kept).status) == ["ok", "ok"]


@pytest.mark.parametrize("page_command", ["report", "history"])
@pytest.mark.quick
def test_only_our_own_pages_are_replaced(page_command):
    store_sweep(*SCALES)
    words = [page_command, bench_runner.load().signature[0], "--out"]
    for name, cause in (("net.py", "must end in .html"), ("index.html", "no report of ours")):
        write(name, "mine")
        assert cause in " ".join(command(*words, name, code=2).err.split()) and Path(name).read_text() == "mine"
    for _ in range(2):
        command(*words, "page.html")


def test_what_a_model_writes_in_a_snapshot_is_kept(cli):
    writes = "pathlib.Path(__file__).with_name('notes.out').write_text('kept')"
    write("project/net.py", f"import pathlib, torch\ndef build():\n    {writes}\n    return torch.nn.Linear(4, 1)")
    cli(*QUICK, *SCALES, "model.target=project/net.py:build")
    Path("project/notes.out").unlink()
    cli("reproduce", bench_runner.load().signature[0], "--snapshot")
    (kept,) = Path("outputs/xps").rglob("notes.out")
    assert kept.read_text() == "kept"


@pytest.mark.quick
def test_a_table_that_another_command_has_just_written_is_not_taken_for_an_edited_one(monkeypatch):
    from bench_runner.store.parquet import collect
    from bench_runner.store.store import Store

    store_sweep(*SCALES)
    for file in Path("outputs").glob("*.parquet"):
        file.unlink()
    take_inventory = collect.take_inventory

    def after_another_command(store, **options):
        monkeypatch.setattr(collect, "take_inventory", take_inventory)
        collect.refresh(Store("outputs"))
        return take_inventory(store, **options)

    monkeypatch.setattr(collect, "take_inventory", after_another_command)
    collect.refresh(Store("outputs"))
    assert not list(Path("outputs").glob("*.kept-*"))
    assert list(pandas.read_parquet("outputs/results.parquet").status) == ["ok"]
