"""Each `format-N` folder is a store as a release wrote it. Every later release must pass on it, unchanged.

`test_766b866.py` has a later store of format 1, with exports.
"""

import json
import shutil
from pathlib import Path

import pandas
import pytest

import bench_runner
from bench_runner.core.columns import COLUMNS
from bench_runner.store.json_files import FORMAT
from tests.stored import command

HERE = Path(__file__).parent
SAME_WORK = ["signature", "benchmark", "status", "parameters", "input_shape", "output_shape", "verification"]


@pytest.fixture(params=range(1, FORMAT + 1))
def written(request):
    """The store is copied to outputs/. Returns the tables that its release made of it."""
    shutil.copytree(HERE / f"format-{request.param}", "outputs")
    return {path.name: pandas.read_parquet(path) for path in Path("outputs").glob("*.parquet")}


def work_of(rows):
    """A check that format 1 called passed may be found to be partial."""
    return rows[SAME_WORK].replace("partial", "passed").to_csv(index=False, float_format="%d")


def decoded(table):
    """JSON has several ways to spell one value."""
    names = [name for name in table if name in COLUMNS and COLUMNS[name].kind == "json"]
    return table.assign(**{name: table[name].map(json.loads, na_action="ignore") for name in names})


def test_it_opens_whole(written):
    assert len(written) == 3 and all(map(len, written.values()))
    for is_from_nothing in (False, True):
        for name in written if is_from_nothing else ():
            Path("outputs", name).unlink()
        assert not command("collect").err
        for name, table in written.items():
            today = pandas.read_parquet(f"outputs/{name}")[table.columns]
            pandas.testing.assert_frame_equal(decoded(today), decoded(table))


def test_every_command_reads_it(written):
    results = written["results.parquet"]
    assert set(results.status) == {"ok", "error", "cancelled"}
    for name, rows in results.groupby("sweep_name"):
        assert name in command("list").out and f"{rows.status.eq('ok').sum()} ok" in command("status", name).out
        assert all(signature in command("show", name).out for signature in rows.signature)
        assert "[bench-runner] " in command("logs", name).out
    assert not command("report", "--all").err
    assert len(bench_runner.compare("outputs/results.parquet", "audio")) == len(results.query("status != 'cancelled'"))


@pytest.mark.parametrize("name", ["audio", "own", "loop", "cluster"])
def test_it_reproduces(written, warm_server, name):
    """Its project's folder is gone, so the user's code comes from the snapshot."""
    again = bench_runner.reproduce(name, "workdir=.", snapshot=name == "own", progress=False)
    assert work_of(again) == work_of(written["results.parquet"].query("sweep_name == @name"))


def test_a_signature_reproduces_from_its_own_file_and_from_the_table(written, warm_server):
    rows = written["results.parquet"].query("sweep_name == 'cluster'")[:1]
    for source in (None, "outputs/results.parquet"):
        again = bench_runner.reproduce(rows.signature.item(), "workdir=.", source=source, progress=False)
        assert work_of(again) == work_of(rows)
