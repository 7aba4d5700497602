"""One sweep runs one version of the code."""

from pathlib import Path

import pytest

from bench_runner.store.rows import sweep_rows
from bench_runner.store.snapshots.snapshot import Snapshot
from tests.harness import QUICK, column, write

# As an editor would, it runs `edit` on the user's folder, once, in the first step of a batch of 2.
NET = """
import json, os, torch
from pathlib import Path
from sizes import WIDTH
here = Path({folder!r})

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, WIDTH * json.loads(Path("settings.json").read_text()), bias=False)

    def forward(self, x):
        if len(x) == 2 and not (here / "edited").exists():
            (here / "edited").touch()
            {edit}
        Path(f"ran-{{len(x)}}").touch()
        return super().forward(x)
"""
SWEEP = ["model=custom", "model.target=net.py:Net", "model.input=[batch,4]", "suite=inference", "batch_size=1,2,3"]
WIDEN = '(here / "sizes.py").write_text("WIDTH = 3")'


def write_project(edit, first_line=""):
    write("net.py", first_line + NET.format(folder=str(Path.cwd()), edit=edit))
    write("sizes.py", "WIDTH = 2")
    write("settings.json", "1")


def latest(store):
    return sweep_rows(store, store.latest_sweep())


@pytest.mark.parametrize(
    "edit",
    [WIDEN, '(here / "settings.json").write_text("5")', '(here / "net.py").unlink()'],
    ids=["a_neighbour", "a_settings_file", "deleted"],
)
def test_an_edit_during_a_benchmark_changes_no_row(cli, store, edit):
    write_project(edit)
    assert cli("-m", *QUICK, *SWEEP).err.count("was edited. The sweep goes on") == 1
    rows = latest(store)
    assert column(rows, "status") == ["ok"] * 3 and column(rows, "parameters") == [8] * 3
    assert len({(row["snapshot"], row["source_hash"]) for row in rows}) == 1


def test_a_model_whose_turn_comes_later_is_kept_too(sweep, store):
    write_project('(here / "later/net.py").write_text("broken")')
    write("later/net.py", "import torch\nNet = lambda: torch.nn.Linear(4, 1)")
    _, later = sweep(*SWEEP, "batch_size=2", "model.target=net.py:Net,later/net.py:Net")
    assert (later["status"], later["parameters"]) == ("ok", 5)
    assert str(Path("later/net.py").resolve()) in Snapshot.load(store.snapshots_dir, later["snapshot"]).files


def test_a_growing_log_is_no_edit_and_what_the_model_writes_stays(sweep):
    write_project('print("more", file=open(here / "log.txt", "a"), flush=True)')
    write("log.txt", "so far\n")
    sweep(*SWEEP)
    assert Path("ran-3").exists()


def test_an_edit_that_no_snapshot_covers_is_named(sweep, tmp_path_factory):
    other = write(tmp_path_factory.mktemp("elsewhere") / "other.py", "")
    imports = f"import sys; sys.path.append({str(other.parent)!r}); import other"
    write_project(f'Path({str(other)!r}).write_text("x = 1")', imports)
    first, _, last = sweep(*SWEEP)
    assert "another version of other." in last["warnings"] and "another version" not in str(first["warnings"])


def test_resume_keeps_the_version_and_a_retry_says_that_it_does_not(cli, store):
    write_project("raise ValueError")
    cli("-m", *QUICK, *SWEEP, "fail_fast=true", code=1)
    write("sizes.py", "WIDTH = 3")
    assert "sizes.py was edited, so the rest runs from the sweep's snapshot" in cli("resume", code=1).err
    assert column(latest(store), "parameters") == [8, None, 8]
    cli("resume", "--retry")
    assert column(latest(store), "parameters") == [8, 12, 8]
    assert "another version of sizes." in latest(store)[1]["warnings"]
