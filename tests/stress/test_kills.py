"""Kills workers, fork servers, supervisors, `collect` and `prune` at seeded moments, while sweeps share one store."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import pandas
import psutil
import pytest

from bench_runner.store.store import Store
from tests.harness import QUICK, is_running, known, wait_until

KILLS = int(os.environ.get("KILLS", 200))
SEED = int(os.environ.get("SEED", 0))
EXPERIMENTS = min(100, KILLS // 2)  # in each sweep. What is left after the last kill is only waited for.
VICTIMS = {"worker": 9, "collect": 6, "supervisor": 4, "server": 1}  # by how often they are chosen
QUIET = {"stdout": subprocess.DEVNULL}

# Collects and prunes without end, so that a kill meets a write and not the imports.
COLLECTOR = """
import os, sys
from bench_runner.cli.main import main
import bench_runner.store.parquet.collect, pandas
while sys.stdin.readline():
    if not (pid := os.fork()):
        print(os.getpid(), flush=True)
        sys.stdout = open(os.devnull, "w")
        while main(["collect"]) == main(["prune", "--yes"]) == 0:
            pass
        os._exit(1)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@dataclass
class Lane:
    """Runs sweeps one after another, and resumes each until it is done."""

    number: int
    start: object
    store: Store
    marker: dict
    sweeps: int = 0
    process: subprocess.Popen = None

    @property
    def name(self):
        return f"lane-{self.number}-{self.sweeps}"

    def keep_running(self, may_start_another=True):
        if self.process and self.process.poll() is None:
            return
        if self.process and self.process.returncode == 0 and may_start_another:
            self.sweeps += 1
        words = ["-m", *QUICK, *known("Scales"), f"seed=range({EXPERIMENTS})", f"name={self.name}"]
        if self.name in [sweep.name for sweep in self.store.sweeps()]:
            words = ["resume", self.name, "--retry"]
        with open("messages", "a") as messages:  # noqa: PTH123
            self.process = self.start(*words, env=self.marker, stderr=messages, **QUIET)

    def descendants(self, depth):
        found = []
        with suppress(psutil.Error):
            found = [psutil.Process(self.process.pid)]
            for _ in range(depth):
                found = [
                    child
                    for parent in found
                    for child in parent.children()
                    if "fork_server" in " ".join(child.cmdline())
                ]
            return found
        return []


def finished_results(store):
    """Reading them also shows that no record is ever half written."""
    records = (json.loads(path.read_text()) for path in store.experiments_dir.glob("*/runs/*.json"))
    return {
        (record["run_id"], result["benchmark"]): result["values"]["time_s"]
        for record in records
        for result in record["results"]
        if result["status"] == "ok"
    }


def read_tables(store):
    return [pandas.read_parquet(path) for path in (store.results_path, store.samples_path, store.telemetry_path)]


def marked_processes(marker):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if marker.items() <= process.environ().items() and is_running(process.pid):
                found.append(process.pid)
    return found


@pytest.mark.stress
def test_nothing_is_lost_doubled_damaged_or_left_running(start, store, tmp_path):
    chance = random.Random(SEED)
    marker = {"STRESSED_STORE": str(tmp_path)}
    kills = Counter()
    seen = {}
    lanes = [Lane(number, start, store, marker) for number in range(3)]

    def kill(victim):
        """False if there is none just now."""
        if victim == "collect":
            print(file=collector.stdin, flush=True)
            pid = int(collector.stdout.readline())
            time.sleep(chance.uniform(0, 0.4))
            os.kill(pid, signal.SIGKILL)
            assert int(collector.stdout.readline()) == -signal.SIGKILL
            return True
        # Mostly one that is at work, or nearly all would die while they import torch.
        at_work = [lane for lane in lanes if lane.descendants(2)]
        choices = lanes if victim == "supervisor" and chance.random() < 0.2 else at_work
        depth = ("supervisor", "server", "worker").index(victim)
        found = [process for lane in choices for process in lane.descendants(depth)]
        with suppress(psutil.NoSuchProcess, IndexError):
            number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            chance.choice(found).send_signal(number)
            return True
        return False

    def try_to_kill(victim):
        for lane in lanes:
            lane.keep_running()
        return kill(victim)

    for lane in lanes:
        lane.keep_running()
    wait_until(lambda: finished_results(store))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with open("messages", "a") as messages:  # noqa: PTH123
        collector = subprocess.Popen([sys.executable, "-c", COLLECTOR], stderr=messages, **pipes)
    with collector:
        for victim in random.Random(SEED).choices(list(VICTIMS), list(VICTIMS.values()), k=KILLS):
            time.sleep(chance.uniform(0, 0.3))
            wait_until(lambda victim=victim: try_to_kill(victim), pause_s=0.01)
            kills[victim] += 1
            now = finished_results(store)
            assert seen.items() <= now.items()
            seen = now
            if all(path.exists() for path in (store.results_path, store.samples_path, store.telemetry_path)):
                assert not read_tables(store)[0].duplicated(["sweep_id", "position", "benchmark"]).any()

    for lane in lanes:
        for _ in range(3):
            if lane.process.wait(300) == 0:
                break
            lane.keep_running(may_start_another=False)
        assert lane.process.wait(300) == 0
    wait_until(lambda: not marked_processes(marker), seconds=10)
    log = (tmp_path / "messages").read_text()
    assert "damaged" not in log and "Traceback" not in log, log[-3000:]

    # As the sweeps left them, with no further `collect`.
    results, samples, _ = tables = read_tables(store)
    finished = finished_results(store)
    assert seen.items() <= finished.items()
    assert results.status.eq("ok").all() and set(results.groupby("sweep_id").size()) == {2 * EXPERIMENTS}
    assert len(results) == len(finished) == 2 * EXPERIMENTS * sum(lane.sweeps + 1 for lane in lanes)
    assert dict(zip(zip(results.run_id, results.benchmark, strict=True), results.time_s, strict=True)) == finished
    assert samples[samples.stage == "step"].groupby(["run_id", "benchmark"]).size().tolist() == [2] * len(results)

    assert start("prune", "--yes", **QUIET).wait() == 0
    assert not any(store.experiments_dir.glob("*/runs/*.log")) and finished_results(store) == finished
    assert all((store.snapshots_dir / f"{snapshot}.zip").exists() for snapshot in results.snapshot)
    store.results_path.unlink()
    assert start("collect", **QUIET).wait() == 0
    for copied, rebuilt in zip(tables, read_tables(store), strict=True):
        pandas.testing.assert_frame_equal(copied, rebuilt)
    print(f"\nkilled {dict(kills)}; {len(results):,} rows in {results.sweep_id.nunique()} sweeps")
