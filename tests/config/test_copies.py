"""Copies of the same files share a signature, and a sweep over them measures each."""

import json
import shutil
from pathlib import Path

import pandas
import pytest

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.data.feeding import group_by_all_but_workers
from bench_runner.store.rows import sweep_rows
from tests.harness import QUICK, experiment, write

LOOP = [*QUICK, "model=resnet18", "chunk_size=16", "batch_size=2", "data=image_folder", "data.workers=0"]


def test_two_disks_give_two_rows_everywhere(cli, samples, store):
    for name in ("fast", "slow"):
        shutil.copytree(samples / "images", name)
    out = cli("-m", *LOOP, "suite=pipeline", "data.path=fast,slow,./fast/", "name=disks").out
    rows = sweep_rows(store, store.latest_sweep())
    assert [Path(row["config"]["data"]["path"]).name for row in rows] == ["fast", "slow"]
    signature = experiment(*LOOP, "suite=pipeline", f"data.path={samples}/images").signature
    assert pandas.read_parquet(store.results_path).signature.tolist() == [signature] * 2
    assert {line.split()[1] for line in out.splitlines() if line.startswith(f"{signature}  ")} == {"fast", "slow"}
    assert len(group_by_all_but_workers(rows)) == 2
    compared = json.loads(cli("compare", "disks", "disks", "--format", "json").out)
    assert [pair["time_s_b"] for pair in compared] == [row["time_s"] for row in rows]
    for source in (["disks"], ["--from", store.results_path]):
        assert "2 experiments" in cli("reproduce", *source, "dry_run=true").err
    cli("report", "disks")
    assert str(Path("slow").absolute()) in Path("report.html").read_text().partition("bench-runner reproduce")[2]


@pytest.mark.quick
def test_two_clones_of_a_model_are_both_measured():
    for clone in ("old", "new"):
        write(f"{clone}/.git/HEAD", "")
        write(f"{clone}/net.py", clone)
    plan = plan_sweep(["model=custom", "model.input=[batch,4]", "model.target=old/net.py:build,new/net.py:build"])
    old, new = plan.experiments
    assert old.signature == new.signature
