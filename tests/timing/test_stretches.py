"""Pairing of benchmarks that read data. tests/bench/accuracy/test_loader.py has the speed-ups on the real clock."""

import json
from contextlib import nullcontext

import psutil
import pytest

from bench_runner.report.recommendation import recommendations
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from bench_runner.timing.pairing import measure_pairs
from bench_runner.timing.stretches import LoaderSide
from tests.fake_workers import FakePool
from tests.harness import QUICK, ROOT, config_of, delayed, on_fake_clock, steps, wait_until

PAIRED = [*QUICK, "baseline.enabled=true", "verify.enabled=true", "timing.processes=3", "timing.iterations=4"]


class QueuedLoader:
    """Serves a loader whose workers deliver together. Whenever it is asked, its queue has filled meanwhile."""

    def __init__(self, workers, batch_s, epoch_start_s=0.0, cached_after=None, items=40):
        self._items = items
        self._round = max(1, workers)
        self._workers = workers
        self._batch_s = batch_s
        self._epoch_start_s = epoch_start_s
        self._cached_after = cached_after
        self._taken = 0

    def _next(self):
        self._taken += 1
        if self._cached_after and self._taken > self._cached_after:
            return self._batch_s / 10
        return self._batch_s * (self._taken % self._round == 0)

    def prepare(self, build):
        facts = {"workers": self._workers, "data_items": self._items}
        description = {"facts": facts, "work_sizes": {"work": 1, "items": 1, "round": self._round}, "warnings": []}
        return description | {"first_steps": [self._next()], "settling_steps": 1}

    def sample(self, count):
        waiting = min(count, 2 * self._workers)
        return {"seconds": {"step": [1e-4] * waiting + [self._next() for _ in range(count - waiting)]}}

    def stretch(self, count, core):
        return {"seconds": {"step": [self._next() for _ in range(count)]}, "core": core}

    def settle(self):
        pass

    def is_crowded(self):
        return False

    def described(self):
        return {"warnings": []}

    def finish(self):
        return {"figures": {"epoch_steps": 40, "epoch_start_s": self._epoch_start_s}}

    def parts_alone(self):
        return {}


def factory(*overrides, **loader):
    config = config_of(*PAIRED, *steps(), *delayed(), "suite=loader", "timing.iterations=10", *overrides)
    return FakePool(lambda: nullcontext(QueuedLoader(**loader))).factory(config, "loader")


def speedup(a, b):
    pairing = measure_pairs(a, b, a.config.timing)
    assert pairing.unpaired_because is None
    return 1 / pairing.ratio.estimate, pairing.notes


@pytest.mark.quick
def test_only_whole_rounds_after_the_queue_has_drained_are_timed():
    assert speedup(factory(workers=0, batch_s=0.1), factory(workers=4, batch_s=0.1)) == (pytest.approx(4), [])


@pytest.mark.quick
def test_persistent_workers_gain_an_epochs_start():
    a = factory(workers=2, batch_s=0.1, epoch_start_s=1.1)
    b = factory("data.persistent_workers=true", workers=2, batch_s=0.1, epoch_start_s=0.1)
    assert speedup(a, b)[0] == pytest.approx((1.1 + 40 * 0.05) / (0.1 + 40 * 0.05))


@pytest.mark.parametrize(
    ("batch_s", "items", "expected", "notes"), [(0.1, 40, 10, 0), (1, 40, 1, 1), (0.03, None, 10, 1)]
)
@pytest.mark.quick
def test_a_cache_is_filled_first_or_the_row_says_that_it_was_not(batch_s, items, expected, notes):
    cached = factory("+data.kwargs.cache=true", workers=0, batch_s=batch_s, cached_after=40, items=items)
    measured, said = speedup(factory(workers=0, batch_s=batch_s), cached)
    assert (measured, len(said)) == (pytest.approx(expected), notes)


def test_a_side_that_waits_is_stopped_with_its_loaders_workers(pool):
    data = ["data=custom", f"data.target={ROOT}/tests/verify/planted_data.py:Signals", "+data.kwargs.how=cache"]
    config = config_of(*PAIRED, *steps(), *data, "+data.kwargs.read_s=0.005", "+data.kwargs.count=8", "suite=loader")
    context = RunContext(pool, "cpu", pool.scratch_dir / "log", Deadline(None))
    with WorkerFactory(config, "loader", context) as real, LoaderSide(real, real, config.timing, 0).running() as side:
        side.take_stretch(100, core=None)
        worker = psutil.Process(side._worker.pids[0])
        processes = [worker, *worker.children(recursive=True)]
        assert len(processes) == 1 + config.data.workers
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
    assert len(side.seconds) == 100 and not psutil.pid_exists(worker.pid)
    assert "data.persistent_workers=true" in side.notes[0]  # Its cache lives in its workers.


@pytest.mark.parametrize(("suite", "expected"), [("loader", 4), ("pipeline", 2)])
def test_a_known_delay_gives_the_true_speedup_and_is_recommended(sweep, store, cli, suite, expected):
    work = on_fake_clock(*steps(forward_s=0.02), *delayed(read_s="0.04,0.01", count=8), "data.workers=0")
    first, quicker = sweep(*work, f"suite={suite}", "variants=[data.kwargs.read_s]", base=PAIRED)
    assert first["is_baseline"] and first["speedup"] is None
    assert quicker["speedup"] == pytest.approx(expected, rel=1e-3)
    assert (quicker["verdict"], quicker["paired"], quicker["verification"]) == ("faster", True, "passed")
    assert "data.kwargs.read_s=0.01" in recommendations([first, quicker], store)[-1].lines[0]
    if suite == "loader":
        out = cli("compare", first["signature"], quicker["signature"], "--live", "--format", "json").out
        (line,) = json.loads(out)
        assert (line["ratio"], line["paired"]) == (pytest.approx(1 / expected, rel=1e-3), True)
