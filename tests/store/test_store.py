import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pandas
import pytest
from omegaconf import OmegaConf

from bench_runner.core.errors import UsageError
from bench_runner.store.store import match_prefix
from bench_runner.store.sweep import Sweep
from tests.harness import QUICK, experiment, known
from tests.stored import command, store_sweep

SCALES = [*known("Scales"), "suite=inference"]
REAL_SWEEP = ["-m", *QUICK, *SCALES]


def results(folder="outputs"):
    return pandas.read_parquet(f"{folder}/results.parquet")


@pytest.mark.slow
def test_two_sweeps_write_to_one_store_at_once(start):
    processes = [start(*REAL_SWEEP, "batch_size=range(1,9)") for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    table = results()
    assert table.status.eq("ok").all() and table.groupby("signature").run_id.nunique().tolist() == [2] * 8


@pytest.mark.parametrize("damage", [lambda text: text[:200], lambda _: "", lambda _: "[]", lambda _: '{"format": 99}'])
def test_a_damaged_record_is_named_and_nothing_else_is_lost(cli, damage):
    store_sweep(*SCALES, "batch_size=1,2,3")
    (path,) = Path("outputs/xps", results().signature[1], "runs").glob("*.json")
    path.write_text(damage(path.read_text()))
    for name in ("collect", "show", "status"):
        assert str(path) in cli(name).err
    assert results().status.tolist() == ["ok", "cancelled", "ok"]
    cli("resume")
    assert results().status.tolist() == ["ok"] * 3


@pytest.mark.quick
def test_records_outlive_their_sweep_and_the_parquet_files():
    store_sweep(*SCALES, "batch_size=1,2")
    before = results()
    (plan,) = Path("outputs/sweeps").glob("*/plan.json")
    plan.write_text("{")
    assert str(plan) in command("collect").err
    shutil.rmtree("outputs/sweeps")
    Path("outputs/results.parquet").write_text("damaged")
    command("show", before.signature[0])
    pandas.testing.assert_frame_equal(results(), before)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_loses_nothing(cli, small_disk):
    where = f"output_dir={small_disk}"
    cli(*REAL_SWEEP, where)
    first = results(small_disk)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 120_000))
    out, err = cli(*REAL_SWEEP, "batch_size=range(2,17)", where, code=1)
    assert "No space left on device" in err and "Traceback" not in err and "cancelled" in out
    pandas.testing.assert_frame_equal(results(small_disk), first)
    kept = {path.stem for path in small_disk.glob("xps/*/runs/*.json") if json.loads(path.read_text())}
    assert len(kept) > 1 and not list(small_disk.rglob("*.tmp"))

    subprocess.run(["mount", "-o", "remount,size=8m", small_disk], check=True)
    cli("resume", where)
    assert results(small_disk).status.tolist() == ["ok"] * 16 and kept <= set(results(small_disk).run_id)


@pytest.mark.quick
def test_text_that_looks_like_a_number_survives_the_store(store):
    saved = experiment("name=955717e8", "model.label=12345678", "suite.train.lr=1e-7")
    store.save_experiment(saved)
    assert store.load_experiment(saved.signature) == saved
    assert OmegaConf.load(store.root / "xps" / saved.signature / "config.yaml").name == "955717e8"


@pytest.mark.quick
def test_prefixes():
    signatures = ["955717e8aaaa", "955717e9bbbb", "123456789012"]
    assert match_prefix("955717e8", signatures, "here") == "955717e8aaaa"
    assert match_prefix("12345678", signatures, "here") == "123456789012"
    with pytest.raises(UsageError, match="could mean 955717e8aaaa, 955717e9bbbb"):
        match_prefix("955", signatures, "here")
    with pytest.raises(UsageError, match="no signature or sweep ffff"):
        match_prefix("ffff", signatures, "here")


@pytest.mark.quick
def test_a_claim_from_another_host_lives_by_its_heartbeat(store):
    sweep = Sweep.create(store.sweeps_dir, [experiment()], None, "test")
    with sweep.claimed():
        path = sweep.live_claim().path
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "elsewhere"}))
        assert sweep.live_claim()
        os.utime(path, (time.time() - 600,) * 2)
        assert sweep.live_claim() is None
