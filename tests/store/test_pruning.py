"""`prune`: what it removes, and all that it must leave."""

import json
import os
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pandas
import pytest
import torch

import bench_runner
from bench_runner.store.record import Record, Result, now
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.source_files import SourceFiles
from bench_runner.store.submission import Assignment, Submission, SubmittedJob
from tests.harness import QUICK, write
from tests.stored import command, store_sweep

DAY_S = 86400
MODEL = ["model=resnet18", "chunk_size=32", "suite=inference"]
NET = "import torch\n\ndef build():\n    return torch.nn.Linear(4, {})\n"
OWN = [*QUICK, "model=custom", "model.target=net.py:build", "model.input=[batch,4]", "suite=inference"]


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def age(path, days):
    os.utime(path, (time.time() - days * DAY_S,) * 2)
    return path


def unused_snapshot(store, text="unused", days=2):
    return age(Snapshot.save(store.snapshots_dir, SourceFiles({"/a.py": text.encode()}), {}).path, days)


def stored_run(*overrides):
    """A sweep of one run, and its log of 10 bytes, its trace of 200 and its program of 3000."""
    store = store_sweep(*MODEL, *overrides)
    sweep = store.latest_sweep()
    path = store.record_path(sweep.experiments[0].signature, f"{sweep.id}.0.1")
    log = write(path.with_suffix(".log"), "x" * 10)
    trace = write(path.with_suffix(".inference.trace.json"), "x" * 200)
    program = write(path.with_suffix(".inference.pt"), "x" * 3000)
    record = Record.load(path)
    record.results[0].values.update(trace=str(trace), artifact=str(program))
    record.save(path)
    command("collect")
    return log, trace, program


def removed(**options):
    return {Path(file["path"]).name for file in bench_runner.prune(yes=True, **options)["removable"]}


def test_it_counts_the_bytes_and_removes_only_with_yes(store):
    files = [*stored_run(), unused_snapshot(store)]
    snapshot_bytes = files[-1].stat().st_size
    before = contents()
    found = json.loads(command("prune", "--format", "json").out)
    assert "--yes" in command("prune").out and found == bench_runner.prune() and contents() == before
    sizes = {kind: totals["removable_bytes"] for kind, totals in found["kinds"].items() if totals["removable_files"]}
    assert sizes == {"logs": 10, "traces": 200, "programs": 3000, "snapshots": snapshot_bytes}
    assert found["bytes"] == sum(len(data) for path, data in before.items() if not path.endswith(".gitignore"))

    command("prune", "--yes")
    after = contents()
    assert {Path(path).name for path in before.keys() - after.keys()} == {file.name for file in files}
    assert all(data == before[path] for path, data in after.items() if not path.endswith(".parquet"))
    assert removed() == set()


def test_rows_say_that_their_files_were_removed(store):
    stored_run()
    before = bench_runner.load()
    assert not before.warnings.any()
    removed()
    for table in (bench_runner.load(), pandas.read_parquet(store.results_path)):
        assert table.warnings[0].count("removed") == 2
        pandas.testing.assert_frame_equal(table.drop(columns="warnings"), before.drop(columns="warnings"))
    command("report")
    assert "removed" in command("show").out and "(removed or moved)" in Path("report.html").read_text()
    for reference in (before.signature[0], before.run_id[0], before.sweep_id[0]):
        assert "removed" in command("logs", reference, code=1).err


def test_older_than_goes_by_each_files_age():
    log, trace, program = stored_run()
    age(log, 31)
    age(trace, 29)
    assert removed(older_than="30d") == {log.name}
    assert removed(older_than=timedelta(weeks=4)) == {trace.name}
    for wrong in ("30", "-1d", "0d", "soon"):
        with pytest.raises(SystemExit, match="2"):
            command("prune", f"--older-than={wrong}", "--yes")
    for options in ({"older_than": 30, "yes": True}, {"yes": "no"}, {"older_than": timedelta(-1), "yes": True}):
        with pytest.raises(bench_runner.UsageError):
            bench_runner.prune(**options)
    assert program.exists()


def test_links_and_other_peoples_files_stay(store):
    log, trace, program = stored_run()
    linked = stored_run("seed=1")
    shutil.move(linked[0].parent, "elsewhere")
    linked[0].parent.symlink_to(Path("elsewhere").absolute())
    trace.unlink()
    trace.symlink_to(write("precious.json", "{}").absolute())
    unused_snapshot(store)
    shutil.move(store.snapshots_dir, "other-disk")
    store.snapshots_dir.symlink_to(Path("other-disk").absolute())
    for path in (
        log.with_name("notes.log"),
        log.with_name("mine.1.1.log"),
        log.with_suffix(".train.pt"),
        log.with_suffix(".inference.allocations.gz"),
        log.with_suffix(".files") / log.name,
        *(store.root / name for name in ("train.log", "modules/a.pt", "exports/a/b.zip", "unknown/a.log")),
    ):
        age(write(path, "mine"), 100)
    before = contents()
    assert removed() == {log.name, program.name}
    assert len(contents()) == len(before) - 2 and trace.is_symlink()


def test_a_colleagues_files_stay(monkeypatch):
    stored_run()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert bench_runner.prune(yes=True)["spared"]["not_yours"] == {"files": 3, "bytes": 3210}


def test_what_a_running_command_may_use_stays(store):
    finished = stored_run()
    running = stored_run("seed=1")
    snapshot = unused_snapshot(store)
    fresh = [unused_snapshot(store, "taken again"), write(store.comparisons_dir / "20260101-000000-abcdef.log", "")]
    Snapshot.save(store.snapshots_dir, SourceFiles({"/a.py": b"taken again"}), {})
    with store.latest_sweep().claimed():
        assert removed() == {file.name for file in finished}
    assert removed() == {file.name for file in (*running, snapshot)}
    assert all(age(file, 2) for file in fresh) and removed() == {file.name for file in fresh}


def test_a_sweep_whose_jobs_cannot_be_seen_keeps_its_files_and_its_snapshot(store):
    stored_run()
    snapshot = unused_snapshot(store)
    folder = store.latest_sweep().folder / "slurm" / "1"
    job = SubmittedJob(folder, "7_0", {}, [Assignment(0, ["inference"], 0, snapshot.stem)])
    Submission(folder, "a cluster that is not here", "someone", [job], None).save()
    write(job.log, "")
    assert removed() == set()
    (folder / "ended").touch()
    assert len(removed()) == 4 and snapshot.exists() and not job.log.exists()


@pytest.mark.parametrize("through_link", [False, True])
def test_a_program_that_another_signature_loads_stays(through_link):
    _, _, program = stored_run()
    torch.save({}, program)
    named = program
    if through_link:
        named = Path("best.pt")
        named.symlink_to(program)
    bench_runner.sweep(*MODEL, f"model.checkpoint={named}", dry_run=True)
    assert len(removed()) == 2 and program.exists()


def test_a_damaged_record_or_a_table_alone_holds_on_to_its_snapshot(store):
    log, _, _ = stored_run()
    in_record, in_table = unused_snapshot(store, "a"), unused_snapshot(store, "b")
    write(log.with_name("20260101-000000-abcdef.0.1.json"), f'{{"environment": {{"snapshot": "{in_record.stem}", ')
    pandas.DataFrame({"snapshot": [in_table.stem]}).to_parquet(store.root / "results.parquet.kept-1")
    foreign = age(write(store.snapshots_dir / "0123456789ab.zip", "no snapshot"), 9)
    command("prune", "--yes")
    assert in_record.exists() and in_table.exists() and foreign.exists() and not log.exists()


def test_a_retry_comes_after_attempts_whose_logs_are_gone(store):
    store_sweep(*MODEL, figures=lambda row: None)
    sweep = store.latest_sweep()
    experiment = sweep.experiments[0]
    store.start_run(experiment.signature, sweep.id, 0)  # It was killed before it had a record.
    failed = store.start_run(experiment.signature, sweep.id, 0)
    record = Record(str(failed), experiment.signature, experiment.plain, {}, [Result("inference", "error", now(), "")])
    record.save(store.record_path(experiment.signature, failed))
    assert len(removed()) == 2
    assert store.start_run(experiment.signature, sweep.id, 0).attempt == 3


def test_every_signature_still_reproduces_with_the_code_that_it_ran(cli, store):
    for outputs in (2, 3):
        write("net.py", NET.format(outputs))
        cli(*OWN, "optimize=jit", "save_artifact=true", "profile=true", f"name=outputs-{outputs}")
    for path in store.snapshots_dir.iterdir():
        age(path, 100)
    pruned = bench_runner.prune(yes=True)
    counts = {kind: totals["removable_files"] for kind, totals in pruned["kinds"].items() if totals["removable_files"]}
    assert counts == {"logs": 2, "traces": 2, "programs": 2} and pruned["spared"]["needed"]["files"] == 2
    assert "(removed or moved)" in cli("show").out
    Path("net.py").unlink()
    for outputs in (2, 3):
        again = bench_runner.reproduce(f"outputs-{outputs}", "profile=false", snapshot=True)
        assert (again.status[0], again.parameters[0]) == ("ok", 5 * outputs)
