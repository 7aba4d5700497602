"""Kills `import`, `bundle`, `reproduce --from`, `compare` and `bisect` at seeded moments."""

import random
import signal
import subprocess
import time
from pathlib import Path

import pandas
import pytest
import torch

import bench_runner
from tests.bundles.projects import CUSTOM, LINEAR
from tests.harness import wait_until, write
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


def test_a_bundle_and_its_unpacked_folder_are_whole_or_absent(cli, start):
    write("net.py", LINEAR)
    torch.save({"weight": torch.zeros(2**25)}, "large.pt")
    signature = bench_runner.sweep(*CUSTOM, "model.checkpoint=large.pt", "dry_run=true").signature[0]
    chance = random.Random(SEED)

    def kill_while_it_writes(words, folder, pattern):
        process = start(*words, stderr=subprocess.DEVNULL, **QUIET)
        wait_until(lambda: any(Path(folder).glob(pattern)) or process.poll() is not None, pause_s=0.002)
        time.sleep(chance.uniform(0, 0.2))
        process.kill()
        process.wait()

    for number in range(ROUNDS):
        pack = ["bundle", signature, "--out", f"{number}/study.zip"]
        kill_while_it_writes(pack, str(number), "*")
        if not Path(pack[-1]).exists():
            cli(*pack)
        unpack = ["reproduce", "--from", pack[-1], "--trust", "dry_run=true", f"output_dir={number}/store"]
        kill_while_it_writes(unpack, str(number), "store/bundles/*")
        assert signature in cli(*unpack).out
        assert len(list(Path(f"{number}/store/bundles").glob("[0-9a-f]*"))) == 1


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
