"""Kills `import`, `compare` and `bisect` at seeded moments, while others read the store."""

import random
import signal
import subprocess
import time
from pathlib import Path

import pandas
import pytest

import bench_runner
from tests.harness import wait_until
from tests.repository import OWN, commit, edit, fingerprint
from tests.stress.test_kills import KILLS, QUIET, SEED, marked_processes

pytestmark = pytest.mark.stress
ROUNDS = max(2, KILLS // 20)


def test_imports_that_were_killed_add_up_to_the_file(cli, start, store):
    edit()
    cli("-m", *OWN, "model.target=net.py:Net", "timing.processes=1", "seed=range(10)", "output_dir=theirs")
    real = pandas.read_parquet("theirs/results.parquet")
    chance = random.Random(SEED)
    copies = (
        real.assign(sweep_id=f"s{n}", run_id=[f"s{n}.{at}.1" for at in real.position]) for n in range(40 * ROUNDS)
    )
    whole = pandas.concat(copies)
    whole.to_parquet("many.parquet")

    def count():
        return sum(1 for _ in store.experiments_dir.glob("*/runs/*.json"))

    for _ in range(ROUNDS):
        goal = count() + chance.randrange(1, 100)
        process = start("import", "many.parquet")
        wait_until(lambda goal=goal, process=process: count() >= goal or process.poll() is not None, pause_s=0.005)
        process.kill()
        process.wait()
        assert "damaged" not in cli("list").err and bench_runner.load().run_id.is_unique
    cli("import", "many.parquet")
    assert sorted(pandas.read_parquet(store.results_path).run_id) == sorted(whole.run_id)


def test_comparisons_that_were_killed_leave_nothing_behind(cli, start, tmp_path, tmp_path_factory, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    edit()
    good = commit()
    cli("-m", *OWN, "model.target=net.py:Net", "name=gate")
    edit(seconds=0.005)
    slow = commit()
    commit()
    before = fingerprint()
    chance = random.Random(SEED)
    scratch = tmp_path_factory.mktemp("scratch")
    marker = {"STRESSED_STORE": str(tmp_path), "TMPDIR": str(scratch)}
    for _ in range(ROUNDS):
        commands = (["bisect", "gate", good, "HEAD"], ["compare", "gate", "--live", "--a-ref", good])
        processes = [start(*words, env=marker, stderr=subprocess.DEVNULL, **QUIET) for words in commands]
        wait_until(lambda: any(scratch.glob("*/commit-*/project/.git")))
        for process in processes:
            time.sleep(chance.uniform(0, 1.5))
            process.send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.wait(60)
        wait_until(lambda: not marked_processes(marker) and not any(scratch.glob("*/commit-*")), seconds=30)
        assert "damaged" not in cli("history", "gate").err
    assert slow in cli("bisect", "gate", good, "HEAD").out and fingerprint() == before
    assert len(pandas.read_parquet("outputs/comparisons.parquet")) == len([*Path("outputs/comparisons").glob("*.json")])
