"""Pairing, on a machine whose clock is ours, and the kernel's account on the real one."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from bench_runner.devices.run_queue import take_stretches
from bench_runner.devices.spec import kind_of
from bench_runner.protocol import Requests, TimedBlock
from bench_runner.timing import pairing
from bench_runner.timing.sequential import StoppingRule
from bench_runner.timing.turns import Pair
from tests.harness import config_of, known


class Machine:
    """Every step takes `drift` longer than the one before, whoever takes it. Its second core is half as fast."""

    def __init__(self, monkeypatch, drift=0.0):
        self.now, self.slowness, self.log = 0.0, ((1 + drift) ** n for n in itertools.count()), []
        monkeypatch.setattr(pairing, "time", SimpleNamespace(monotonic=lambda: self.now))

    def subject(self, name, step_s, device="cpu", threads=1, slow_every=None, own_core=0):
        @contextmanager
        def worker(_, load):
            numbers = itertools.count(1)

            def take(count, core):
                factors = [2 if slow_every and next(numbers) % slow_every == 0 else 1 for _ in range(count)]
                self.now += sum(seconds := [step_s * one * (1 + core) * next(self.slowness) for one in factors])
                return seconds

            def call(request, counts=None, core=None):
                op, core = request.__name__, own_core if core is None else core
                self.log.append((name, op, sum(counts) if op == "turn" else None))
                if op == "prepare":
                    facts = {"facts": {"threads": threads}, "workload": {"work": 1, "round": 1}}
                    return facts | {"first_steps": [step_s], "settling_steps": 1}
                if op == "turn":
                    stretches = [stretch(*take(count, core)) for count in counts]
                    stretches[0]["seconds"][0] *= 5 if step_s < 0.05 else 1  # cold caches
                    return {"stretches": stretches, "core": core}
                return False

            yield SimpleNamespace(call=call)

        plain = {"is_compiled": False, "reads_data": False, "ranks": 1, "centre": statistics.median}
        site = SimpleNamespace(kind=kind_of(device))
        return SimpleNamespace(worker=worker, build={}, load_now=lambda: None, site=site, **plain)


def stretch(*seconds, lost_s=0.0, doubt_s=0.0, crowds_itself=False):
    return TimedBlock(seconds=list(seconds), lost_s=lost_s, doubt_s=doubt_s, crowds_itself=crowds_itself)


def timing(*overrides):
    return config_of("timing.warmup=1", *(f"timing.{override}" for override in overrides)).timing


def test_taking_turns_on_one_core_cancels_drift_and_cold_first_steps(monkeypatch):
    machine = Machine(monkeypatch, drift=0.01)
    sides = machine.subject("a", 0.01), machine.subject("b", 0.011, own_core=1)
    result = pairing.measure_pairs(*sides, timing("processes=2"))
    assert [pair.typical for pair in result.pairs] == pytest.approx([1.1, 1.1], rel=0.006)
    assert re.fullmatch("(abba)+(baab)+", "".join(name for name, op, _ in machine.log if op == "turn"))
    fixed = pairing.measure_pairs(*sides, timing("processes=2", "iterations=7"))
    assert [len(side) for pair in fixed.seconds for side in pair] == [7] * 4


def test_gpu_turns_last_50_ms_and_threads_come_to_rest_between_turns(monkeypatch):
    machine = Machine(monkeypatch)
    sides = [machine.subject(name, 0.001, "cuda:0", threads=2) for name in "ab"]
    pairing.measure_pairs(*sides, timing("processes=1", "budget_s=0.1"))
    turns = [(entry, following) for entry, following in itertools.pairwise(machine.log) if entry[1] == "turn"]
    assert turns and all(count > 50 and following[:2] == (name, "rest") for (name, _, count), following in turns)


def test_a_clear_difference_leaves_most_of_the_budget(monkeypatch):
    machine = Machine(monkeypatch)
    result = pairing.measure_pairs(machine.subject("a", 0.004), machine.subject("b", 0.006), timing())
    assert (len(result.pairs), result.ratio.verdict, result.ratio.estimate) == (4, "slower", pytest.approx(1.5))
    assert machine.now < 2


@pytest.mark.parametrize(("step_s", "every"), [(0.004, 10), (0.004, 3), (0.004, 4), (0.0001, 10), (0.1, 10)])
def test_a_step_that_is_slow_now_and_then_fails_the_gate(monkeypatch, step_s, every):
    machine = Machine(monkeypatch)
    sides = machine.subject("a", step_s), machine.subject("b", step_s, slow_every=every)
    ratio = pairing.measure_pairs(*sides, timing("budget_s=45"), StoppingRule(limit=0.05)).ratio
    assert ratio.verdict == "slower" and ratio.typical < 1.1
    assert ratio.estimate - 1 == pytest.approx(1 / every, rel=0.25)


def test_known_waits_are_taken_off_and_doubtful_steps_dropped():
    rounds = [
        ([stretch(14, lost_s=4)], [stretch(30, doubt_s=8)]),
        ([stretch(25, doubt_s=8)], [stretch(19, lost_s=8), stretch(11, doubt_s=0.1)]),
        ([stretch(4, 16)], [stretch(8, 18, lost_s=4)]),
    ]
    pair = Pair.of_rounds(rounds)
    assert pair.counted == ([10, 4, 16], [11] * 4) and (pair.typical, pair.total) == pytest.approx((1.1, 1.1))
    assert pair.seconds == ([14, 25, 4, 16], [30, 19, 11, 8, 18])


def test_a_program_that_crowds_itself_keeps_its_waits():
    assert Pair.of_rounds([([stretch(10)], [stretch(20, lost_s=10, crowds_itself=True)])]).typical == pytest.approx(2)
    always = [([stretch(10)], [stretch(20, doubt_s=10)])] * 9 + [([stretch(10)], [stretch(10)])]
    assert Pair.of_rounds(always).typical == pytest.approx(2)


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs two cores of Linux")
@pytest.mark.parametrize(("free_cores", "is_held"), [(1.0, True), (1.8, False)])
def test_threads_are_held_apart_only_if_other_programs_leave_too_few_cores(pool, free_cores, is_held):
    build = {"config": config_of(*known("Scales"), "threads=2").plain(), "benchmark": "inference", "device": "cpu"}
    own = os.sched_getaffinity(server := pool._server.pid)

    def allow(cores):
        os.sched_setaffinity(server, cores)
        with pool.client():  # which uses up the worker that was forked ahead
            pass

    allow({0, 1})  # This test's process may have only one.
    try:
        with pool.client() as worker:
            worker.call(Requests.mind_load, {"free_cores": free_cores, "busiest_core": 1})
            worker.call(Requests.prepare, build | {"cache_dir": str(Path.cwd())})
            worker.call(Requests.turn, [1], 1)
            masks = [os.sched_getaffinity(thread.id) for thread in psutil.Process(worker.pids[0]).threads()]
    finally:
        allow(own)
    assert (masks[0], masks.count({0})) == (({1}, 1) if is_held else ({0, 1}, 0))


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's account of waiting")
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_the_kernel_accounts_for_a_neighbour_on_the_same_core(is_asynchronous):
    def take(_):
        start, end = time.monotonic(), time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return [time.monotonic() - start]

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen(
        [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            busy.stdout.readline()
            stretches = take_stretches(take, [1] * 3, len(cores), is_asynchronous)
        finally:
            busy.kill()
            os.sched_setaffinity(0, cores)
    if is_asynchronous:  # A GPU may have worked meanwhile.
        assert all(one["lost_s"] == 0 and one["doubt_s"] > 0.02 for one in stretches)
    else:
        assert min(one["seconds"][0] for one in stretches) > 0.12
        assert min(one["seconds"][0] - one["lost_s"] for one in stretches) == pytest.approx(0.1, rel=0.1)
