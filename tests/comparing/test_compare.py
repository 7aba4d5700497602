import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas
import pytest

from bench_runner.comparing.stored import compare_pairs
from tests.harness import column, write
from tests.repository import OWN, edit


@pytest.fixture
def record(cli):
    def run(name, *overrides, code=0, **changes):
        edit(**changes)
        cli("-m", *OWN, "model.target=net.py:Net", f"name={name}", *overrides, code=code)
        return pandas.read_parquet("outputs/results.parquet").iloc[-1]

    return run


def test_stored_runs_by_every_kind_of_name(cli, record):
    before = record("before")
    shutil.copy("outputs/results.parquet", "before.parquet")
    after = record("after", seconds=0.06)
    for names in (
        ["before", "after"],
        [before.run_id, after.run_id],
        ["before.parquet", "after"],
        [after.signature] * 2,
    ):
        (line,) = json.loads(cli("compare", *names, "--format", "json").out)
        assert (line["benchmark"], line["verdict"], line["ratio"]) == (
            "inference",
            "slower",
            after.time_s / before.time_s,
        )
        assert line["ratio_low"] < line["ratio"] / 1.3 and "source of net" in line["differences"]
    (line,) = json.loads(cli("compare", "before", "after", "--fail-above", "5%", "--format", "json", code=1).out)
    assert line["gate"] == "failed" and len(line["regressions"]) == 1
    cli("compare", "after", "before", "--fail-above", "5%")


def test_the_gate_fails_on_memory_and_on_rows_that_fail_or_are_missing(cli, record):
    record("before", "batch_size=1,2,3")
    record("after", "batch_size=1,2", mib=2, fails_at=2, code=1)
    gate = ["--fail-above", "5%", "--format=json"]
    lines = json.loads(cli("compare", "before", "after", *gate, code=1).out)
    assert column(lines, "gate") == ["failed"] * 3
    assert {line["status_b"]: line["memory_ratio"] for line in lines} == {
        "ok": pytest.approx(2, 0.001),
        "error": None,
        None: None,
    }
    cli("compare", "before", "after")
    lines = json.loads(cli("compare", "before", "before", *gate, "--no-require-verdict").out)
    assert column(lines, "gate") == ["undecided"] * 3
    assert "--live" in cli("compare", "before", "before", "--fail-above", "5%", code=2).err


def test_kinds_of_device_are_compared_only_if_picked(cli, record):
    record("here")
    pandas.read_parquet("outputs/results.parquet").assign(device_name="NVIDIA H100").to_parquet("there.parquet")
    assert "--a-device" in cli("compare", "here", "there.parquet", code=2).err
    kind = pandas.read_parquet("outputs/results.parquet").device_name[0]
    assert "-> NVIDIA H100" in cli("compare", "here", "there.parquet", "--a-device", kind, "--b-device", "h100").out
    assert "--trust" in cli("compare", "here", "there.parquet", "--live", code=2).err


@pytest.mark.quick
def test_stored_verdicts_allow_for_drift_and_for_the_number_of_comparisons():
    def pair(time_s, spread, processes=5):
        def row(seconds):
            interval = (
                {"time_low_s": seconds / spread, "time_high_s": seconds * spread}
                if processes > 1
                else {"time_low_s": None}
            )
            return {"status": "ok", "time_s": seconds, "processes": processes, "peak_memory_bytes": 1} | interval

        return row(1.0), row(time_s)

    def verdict(pairs, drift=0.3):
        return compare_pairs(pairs, drift)[0].verdict

    assert (verdict([pair(1.2, 1.001)]), verdict([pair(1.2, 1.001)], drift=0.05)) == ("inconclusive", "slower")
    assert (verdict([pair(1.5, 1.15)]), verdict([pair(1.5, 1.15)] * 100)) == ("slower", "inconclusive")
    assert verdict([pair(9, 1, processes=1)]) == "inconclusive"


def test_live_catches_a_slowdown_between_two_checkouts(cli, record):
    Path(".git").mkdir()
    signature = record("main").signature
    edit("branch", seconds=0.012)
    command = ["compare", signature, "--live", "--b-checkout", "branch", "--fail-above", "5%", "--format", "json"]
    (line,) = json.loads(cli(*command, "timing.processes=6", code=1).out)
    assert (line["verdict"], line["paired"], line["memory_ratio"]) == ("slower", True, 1)
    assert line["ratio"] == pytest.approx(3, rel=1e-3)
    assert "source of net" in line["differences"]
    assert "Both sides would run" in cli("compare", signature, "--live", "--a-checkout", ".", code=2).err
    assert "does not exist" in cli("compare", signature, "--live", "--b-checkout", "outputs", code=2).err


@pytest.mark.slow
def test_live_with_another_python(cli, record):
    signature = record("main").signature
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    command = ["compare", signature, "--live", "--b-python", "other/bin/python"]
    assert "torch is not installed there" in cli(*command, code=1).err
    (site,) = Path("other").glob("lib/*/site-packages")
    write(site / "torch.pth", f"{sysconfig.get_path('purelib')}\nimport sys; sys.slowness = 4\n")
    (line,) = json.loads(cli(*command, "timing.processes=6", "--format", "json").out)
    assert line["verdict"] == "slower"
