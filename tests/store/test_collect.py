import json
import os
import shutil
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest

import bench_runner
from bench_runner.store.parquet import index as store_index
from bench_runner.store.parquet import parquet_file, reading
from bench_runner.store.record import Record
from tests.harness import QUICK, known
from tests.stored import command, store_sweep

SCALES = [*known("Scales"), "suite=inference"]
FILES = [Path(f"outputs/{name}.parquet") for name in ("results", "samples", "telemetry")]


@pytest.fixture
def three_sweeps(monkeypatch):
    monkeypatch.setattr(parquet_file, "_ROW_GROUP_BYTES", 1)  # so that copies cross row groups
    for name, sizes in (("a", "1,2"), ("b", "2,3,4"), ("c", "5")):
        store_sweep(*SCALES, f"name={name}", f"batch_size={sizes}")
    return pandas.read_parquet(FILES[0])


def record_of(row):
    return Path(f"outputs/xps/{row.signature}/runs/{row.run_id}.json")


def collected():
    """What `collect` makes of the files that are there, which must be what it makes from nothing."""
    command("collect")
    updated = list(map(pandas.read_parquet, FILES))
    FILES[0].unlink()
    command("collect")
    for table, path in zip(updated, FILES, strict=True):
        pandas.testing.assert_frame_equal(table, pandas.read_parquet(path))
    return updated[0]


@pytest.mark.quick
def test_only_a_sweep_that_changed_is_read_again(three_sweeps, monkeypatch):
    read = []
    load = Record.load
    monkeypatch.setattr(Record, "load", lambda path: read.append(Path(path).stem) or load(path))
    written = FILES[0].stat().st_mtime_ns
    assert "6 rows" in command("collect").out and not read and FILES[0].stat().st_mtime_ns == written
    path = record_of(three_sweeps.loc[3])
    path.write_text(path.read_text().replace('"hostname": "', '"hostname": "new '))
    command("collect")
    assert read == three_sweeps.run_id[2:5].tolist()
    assert collected().hostname.str.startswith("new ").tolist() == [False] * 3 + [True, False, False]


@pytest.mark.quick
def test_records_and_sweeps_that_come_and_go_by_hand(three_sweeps):
    record_of(three_sweeps.loc[2]).rename("aside.json")
    shutil.rmtree(f"outputs/sweeps/{three_sweeps.sweep_id[0]}")
    assert collected()[["batch_size", "status"]].to_numpy().tolist() == [
        [2, "cancelled"],
        *([size, "ok"] for size in (3, 4, 5, 1, 2)),
    ]
    Path("aside.json").rename(record_of(three_sweeps.loc[2]))
    assert sorted(collected().run_id) == sorted(three_sweeps.run_id)


@pytest.mark.quick
def test_a_damaged_or_edited_table_is_not_copied_on(three_sweeps):
    def flip_a_bit():
        data = bytearray(FILES[1].read_bytes())
        data[data.index(pandas.read_parquet(FILES[1]).time_s.to_numpy()[:1].tobytes()[:4])] ^= 1
        FILES[1].write_bytes(data)

    older = FILES[1].read_bytes()
    for harm in (flip_a_bit, lambda: FILES[1].write_bytes(older), lambda: three_sweeps[:2].to_parquet(FILES[0])):
        harm()
        store_sweep(*SCALES)
        assert collected().run_id[:6].tolist() == three_sweeps.run_id.tolist()


@pytest.mark.quick
def test_a_value_of_the_wrong_type_costs_one_row(three_sweeps):
    path = record_of(three_sweeps.loc[3])
    record = json.loads(path.read_text())
    record["results"][0]["values"]["time_s"] = "fast"
    path.write_text(json.dumps(record))
    assert all(str(path) in command("collect").err for _ in range(2))
    assert collected().batch_size.tolist() == [1, 2, 2, 4, 5]


@pytest.mark.quick
def test_a_record_that_could_not_be_read_is_tried_again(three_sweeps):
    path = record_of(three_sweeps.loc[3])
    text = path.read_text()
    written = path.stat().st_mtime_ns
    for content, status in (("?" * len(text), "cancelled"), (text, "ok")):
        path.write_text(content)
        os.utime(path, ns=(written + 1, written + 1))
        command("collect")
        assert pandas.read_parquet(FILES[0]).status[3] == status


@pytest.mark.quick
def test_a_table_of_a_later_format_is_refused(monkeypatch):
    monkeypatch.setattr(parquet_file, "FORMAT", 99)
    store_sweep(*SCALES)
    assert "needs a newer bench-runner" in command("reproduce", "--from", FILES[0], code=2).err


@pytest.mark.quick
def test_what_a_killed_writer_left_is_removed_after_an_hour(three_sweeps):
    old, new = (Path(f"outputs/.results.parquet.{name}.tmp") for name in ("old", "new"))
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    store_sweep(*SCALES)
    assert not old.exists() and new.exists()


@pytest.mark.quick
def test_labels_are_plain_text_for_pandas(three_sweeps):
    samples = pandas.read_parquet(FILES[1])
    assert samples.run_id.dtype == three_sweeps.run_id.dtype and samples.iteration.tolist() == [0, 1] * 6


@pytest.mark.parametrize("path", FILES[:2], ids=str)
@pytest.mark.parametrize("is_a_store", [True, False])
def test_someone_elses_file_is_left_as_it_is(cli, path, is_a_store):
    path.parent.mkdir()
    if is_a_store:
        store_sweep(*SCALES, "batch_size=1,2", output_dir="theirs")
        shutil.copy(Path("theirs", path.name), path)
    else:
        pandas.DataFrame({"price": range(5)}).to_parquet(path)
    theirs = path.read_bytes()
    assert f"{path}: it was not made from this store's records" in cli(*QUICK, *SCALES, code=1).err
    assert "1 ok" in cli("show").out and "Move it elsewhere" in cli("collect", code=1).err
    with pytest.warns(UserWarning, match="left as it is"):
        assert len(bench_runner.sweep(*QUICK, *SCALES, progress=False)) == 1
    assert path.read_bytes() == theirs
    path.rename("moved.parquet")
    assert "2 rows" in cli("collect").out


@pytest.mark.quick
def test_a_file_that_holds_more_than_the_records_is_kept_aside():
    def annotate():
        table = pyarrow.parquet.read_table(FILES[0])  # Arrow carries our metadata over.
        pyarrow.parquet.write_table(table.append_column("note", [["mine"]]), FILES[0])

    def take_from_a_fuller_copy():
        shutil.copytree("outputs", "theirs")
        store_sweep(*SCALES, output_dir="theirs")
        shutil.copy("theirs/results.parquet", FILES[0])

    store_sweep(*SCALES)
    for change in (annotate, take_from_a_fuller_copy, lambda: FILES[0].write_text("a,b")):
        change()
        before = FILES[0].read_bytes()
        err = command("collect").err
        (kept,) = Path("outputs").glob("*.kept-*")
        assert kept.read_bytes() == before and kept.name in err and len(pandas.read_parquet(FILES[0])) == 1
        kept.unlink()


@pytest.mark.quick
def test_a_column_that_two_plug_ins_declare_with_different_types_loses_no_value(three_sweeps):
    for index, kind, value in ((0, "int", 7), (5, "text", "seven")):
        path = record_of(three_sweeps.loc[index])
        record = json.loads(path.read_text())
        record["results"][0]["values"] |= {"own": value, "added_columns": {"own": [kind, "Its own."]}}
        path.write_text(json.dumps(record))
        assert collected().own[0] == (7 if index == 0 else "7")
    assert collected().own.dropna().tolist() == bench_runner.load().own.dropna().tolist() == ["7", '"seven"']


@pytest.mark.quick
def test_a_large_store_reads_like_a_small_one(three_sweeps, monkeypatch):
    """In batches that cut sweeps apart, and through results.parquet."""
    listed = command("list").out
    loaded = bench_runner.load()
    paths = sorted(Path("outputs").glob("*.parquet"))
    tables = list(map(pandas.read_parquet, paths))
    monkeypatch.setattr(reading, "_BATCH_SIZE", 1)
    monkeypatch.setattr(store_index, "_MAX_FROM_RECORDS", 0)
    paths[0].unlink()
    assert command("list").out == listed
    monkeypatch.setattr(Record, "load", None)  # That has rebuilt the file, so no record is opened again.
    assert command("list").out == listed and bench_runner.load().equals(loaded)
    assert all(pandas.read_parquet(path).equals(table) for path, table in zip(paths, tables, strict=True))


@pytest.mark.quick
def test_list_notices_a_record_that_was_removed_by_hand(three_sweeps):
    assert "cancelled" not in command("list").out
    next(Path("outputs/xps").glob("*/runs/*.json")).unlink()
    assert "cancelled" in command("list").out


@pytest.mark.quick
def test_a_changed_sweep_between_others_keeps_its_place_and_its_samples(three_sweeps):
    samples = pandas.read_parquet(FILES[1])
    os.utime(record_of(three_sweeps.loc[3]), (0, 0))
    pandas.testing.assert_frame_equal(collected(), three_sweeps)
    pandas.testing.assert_frame_equal(pandas.read_parquet(FILES[1]), samples)


@pytest.mark.quick
def test_json_columns_keep_their_text_and_take_a_file_name_that_is_not_utf8():
    names = {"größe": "1", os.fsdecode(b"caf\xe9"): "2"}
    store_sweep(*SCALES, figures=lambda row: {"source_files": names})
    cell = pandas.read_parquet(FILES[0]).source_files[0]
    assert "größe" in cell and json.loads(cell) == names
