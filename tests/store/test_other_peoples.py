"""Reading and importing a colleague's parquet file."""

import json
import shutil
from pathlib import Path

import pandas
import pytest

import bench_runner
from bench_runner.core.errors import UsageError
from tests.harness import ROOT, known, write
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick

NET = """
import pathlib, torch
pathlib.Path({mark!r}).touch()
def build():
    return torch.nn.Linear(4, 4)
"""
THEIRS = "theirs/results.parquet"


def two_of_three(row):
    """The last experiment never ran, which leaves two cancelled rows."""
    return None if row["position"] == 2 else {}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colleague")
    write(folder / "net.py", NET.format(mark=str(folder / "ran")))
    model = ["model=custom", f"model.target={folder}/net.py:build", "model.input=[batch,4]"]
    store_sweep(*model, "batch_size=1,2,3", "name=shared", figures=two_of_three, output_dir=folder / "out")
    return folder


@pytest.fixture
def theirs(recorded, store):
    shutil.copytree(recorded / "out", "theirs")
    yield pandas.read_parquet(THEIRS)
    assert not (recorded / "ran").exists()


def comparable(frame):
    frame = frame.drop(columns="imported_from").sort_values(["position", "benchmark"], ignore_index=True)
    return frame.assign(config=frame.config.map(json.loads))


def test_a_file_reads_like_a_store_and_leaves_none(theirs):
    assert "4 ok, 2 cancelled" in command("show", THEIRS).out
    from_store = command("show", "shared", "--format", "metrics", "output_dir=theirs").out
    assert command("show", "shared", "--from", THEIRS, "--format", "metrics").out == from_store
    assert "Report:" in command("report", THEIRS).out and f"--from {THEIRS}" in Path("report.html").read_text()
    assert len(json.loads(command("history", theirs.signature[0][:6], THEIRS, "--format", "json").out)) == 2
    pandas.testing.assert_frame_equal(comparable(bench_runner.load(THEIRS)), comparable(theirs))
    theirs[["signature", "benchmark", "config", "status", "time_s"]].to_parquet("few.parquet")
    assert list(bench_runner.load("few.parquet").batch_size) == list(theirs.batch_size)
    assert "3 experiments" in command("history", THEIRS, code=2).err and not Path("outputs").exists()


def test_overlapping_parts_add_up_to_the_whole_once(theirs):
    theirs[(theirs.benchmark == "train") & (theirs.position > 0)].to_parquet("part.parquet")
    assert "Imported 2 rows" in command("import", "part.parquet").out and len(bench_runner.load()) == 2
    pandas.concat([theirs, theirs]).to_parquet("twice.parquet")
    assert bench_runner.import_results("twice.parquet")["rows"] == 4
    assert "Imported 0 rows" in command("import", THEIRS).out
    imported = pandas.read_parquet("outputs/results.parquet")
    pandas.testing.assert_frame_equal(comparable(imported), comparable(theirs))
    assert imported.imported_from.notna().all() and "4 ok, 2 cancelled" in command("list").out
    assert bench_runner.import_results("outputs/results.parquet", output_dir="theirs")["rows"] == 0


def test_samples_come_along_and_runs_that_diverged_are_both_kept(theirs):
    command("import", THEIRS)
    assert pandas.read_parquet("outputs/samples.parquet").equals(pandas.read_parquet("theirs/samples.parquet"))
    other = theirs[theirs.status == "ok"].assign(started_at=lambda rows: rows.started_at + pandas.Timedelta("1h"))
    other.to_parquet("other.parquet")
    for store in ("outputs", "theirs"):
        assert [bench_runner.import_results("other.parquet", output_dir=store)["rows"] for _ in "12"] == [4, 0]
        assert len(bench_runner.load(output_dir=store)) == 10
    assert bench_runner.import_results(THEIRS)["rows"] == 0


def test_the_cause_of_a_failure_is_imported():
    failure = {"status": "crashed", "error": "It was killed.", "cause": "killed"}
    store_sweep(*known("Scales"), "suite=inference", figures=lambda row: failure, output_dir="theirs")
    bench_runner.import_results(THEIRS)
    assert bench_runner.load().loc[0, list(failure)].to_dict() == failure


def test_importing_is_no_consent_to_run_it(theirs):
    command("import", THEIRS)
    signature = theirs.signature[0]
    for words in (["reproduce", signature], ["reproduce", "shared"], ["compare", signature, "--live"]):
        assert "--trust" in command(*words, code=2).err
    assert "--trust" in command("compare", "shared", "--live", code=2).err
    assert "was imported" in command("resume", "shared", code=2).err
    assert "was imported" in command("export", signature, "--out", "fast", code=2).err


@pytest.mark.parametrize(
    "change",
    [
        {"signature": "../../escape"},
        {"signature": "0" * 12},
        {"sweep_id": "../escape", "run_id": "../escape.0.1"},
        {"position": 10**12},
        {"time_s": "quick"},
        {"config": "[1]"},
        {"config": "{"},
        {"status": "fine"},
        {"added_columns": '{"a b": ["float", ""]}'},
    ],
    ids=str,
)
def test_a_file_with_a_wrong_value_is_refused_whole(theirs, change):
    theirs.assign(**change).to_parquet("wrong.parquet")
    assert "wrong.parquet" in command("import", "wrong.parquet", code=2).err and not Path("outputs").exists()


def test_a_file_of_format_1_is_read_and_imported():
    file = ROOT / "tests/compatibility/format-1/results.parquet"
    old = pandas.read_parquet(file)
    for name in ("show", "report", "import"):
        command(name, file)
    names = ["sweep_id", "position", "benchmark", "signature", "status", "time_s", "peak_memory_bytes"]
    assert bench_runner.load()[names].equals(old[names])


def through_csv(rows):
    rows.to_csv("rows.csv", index=False)
    return pandas.read_csv("rows.csv", dtype={"signature": str})


SAVED = {
    "shuffled": lambda rows: rows.sample(frac=1, random_state=0)[rows.columns[::-1]],
    "indexed": lambda rows: rows.set_index(["signature", "benchmark"]),
    "categories": lambda rows: rows.astype({"status": "category", "signature": "category"}),
    "nullable": lambda rows: rows.convert_dtypes(),
    "local time": lambda rows: rows.assign(started_at=rows.started_at.dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")),
    "annotated": lambda rows: rows.dropna(axis=1, how="all").assign(remark="=1+1"),
    "csv": through_csv,
}


@pytest.mark.parametrize("change", SAVED.values(), ids=SAVED)
def test_a_file_that_pandas_saved_again_imports_alike(theirs, change):
    change(theirs).to_parquet("again.parquet", compression="zstd")
    assert bench_runner.import_results("again.parquet")["rows"] == 6
    pandas.testing.assert_frame_equal(comparable(bench_runner.load()), comparable(theirs))
    assert bench_runner.import_results(THEIRS)["rows"] == 0


def test_text_that_csv_made_a_number_is_spelled_again_or_else_refused(theirs):
    texts = {"cuda_version": "13.0", "cuda_visible_devices": "0", "chunk_size": "224", "slurm_job_id": "4071"}
    rows = theirs.assign(**texts)
    rows.loc[0, "slurm_job_id"] = None  # so that the others become floats
    through_csv(rows).to_parquet("again.parquet")
    assert bench_runner.load("again.parquet").iloc[-1][list(texts)].to_dict() == texts
    through_csv(theirs.assign(source_hash="955717e8")).to_parquet("lost.parquet")
    with pytest.raises(UsageError, match=r"source_hash of row 0 .* dtype=str"):
        bench_runner.import_results("lost.parquet")
