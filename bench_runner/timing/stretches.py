"""One side of a pair whose benchmark reads data. It is timed by whole stretches, and suspended between them.

A loader that waits would fill its queue for free, on the cores of the other side. So all of a side's processes are
stopped while it waits. A read that is under way still ends meanwhile, so each stretch also drains the queue first.
"""

import math
import signal
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from bench_runner.config.config import Timing
from bench_runner.data.spec import DataSpec, FileData
from bench_runner.protocol import Build, FirstStepReport, Requests, Samples
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process_tree import signal_groups
from bench_runner.timing.process import warm_up

_LEAST_ROUNDS = 2  # of the loader's workers, in a stretch
_MOST_STEPS = 1000  # of a stretch
_LONGEST_STRETCH_S = 0.5
_SHORTEST_STEP_S = 1e-6
_CLEARLY_LONGER = 1.25  # a step than the loader's share of it, for the queue to fill
_LOADING_STAGES = ("read", "transform", "collate")

# Shares of the budget
_FOR_A_STRETCH = 1 / 50
_FOR_WARMING_UP = 1 / 30
_FOR_FILLING_A_CACHE = 1 / 2
_FOR_AN_UNKNOWN_EPOCH = 1 / 8


class LoaderSide:
    """Times one side of a pair, and keeps its steps."""

    def __init__(self, factory: WorkerFactory, other: WorkerFactory, timing: Timing, number: int) -> None:
        """`other` is the other side's factory, and `number` the pair's."""
        self._factory = factory
        self._timing = timing
        self._number = number
        self._data = factory.config.data
        self._other_data = other.config.data
        self._lead_steps = 0  # untimed, at the start of each stretch
        self.seconds: list[float] = []
        self.notes: list[str] = []

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Starts the worker and warms it up. Once the block has ended, `seconds` and `notes` are complete."""
        with self._factory.worker("paired") as self._worker:
            prepared = self._worker.call(Requests.prepare, self._build())
            self.work = prepared["work_sizes"]["work"]
            self._round = prepared["work_sizes"]["round"]
            self._warm_up(prepared)
            self._signal(signal.SIGSTOP)
            yield self
            with self._resumed():
                self.notes += self._worker.call(Requests.described)["warnings"][len(prepared["warnings"]) :]
                if self._data.persistent_workers != self._other_data.persistent_workers:
                    self._add_epoch_start()

    @property
    def steps_of_turn(self) -> int:
        """The steps of an interleaved stretch. A side takes at least two such."""
        if self._timing.iterations != "auto":
            return math.ceil(self._timing.iterations / 2)
        stretch_s = min(_LONGEST_STRETCH_S, _FOR_A_STRETCH * self._timing.budget_s)
        return max(_LEAST_ROUNDS * self._round, min(_MOST_STEPS, math.ceil(stretch_s / self.step_s)))

    def take_stretch(self, count: int, core: int | None) -> int | None:
        """Times at least that many steps, starting on that core. Returns the core for the next turn.

        Workers deliver together, so only whole rounds of them show their pace.
        """
        count = math.ceil(count / self._round) * self._round
        with self._resumed():
            stretch = self._worker.call(Requests.stretch, self._lead_steps + count, core)
        self.seconds += stretch["seconds"]["step"][self._lead_steps :]
        return stretch["core"]

    def is_crowded(self) -> bool:
        with self._resumed():
            return self._worker.call(Requests.is_crowded)

    def _build(self) -> Build:
        """Each pair shuffles in another way, so that the interval also covers how items differ in their cost."""
        build = self._factory.build
        build["config"]["seed"] = (self._factory.config.seed + self._number) % 2**32
        return build

    def _warm_up(self, prepared: FirstStepReport) -> None:
        brief = self._timing.model_copy(update={"budget_s": _FOR_WARMING_UP * self._timing.budget_s})
        taken = len(warm_up(self._worker, prepared, brief).seconds)
        seconds = self._sample_round()
        items = prepared["facts"].get("data_items")
        if items:
            epoch_steps = math.ceil(items / prepared["work_sizes"]["items"])
            steps = self._rest_of_first_epoch(epoch_steps - taken - self._round)
        else:
            steps = self._steps_for_unknown_epoch()
        if steps > 0:
            self._worker.call(Requests.sample, count=steps)
            seconds = self._sample_round()
        self._lead_steps = self._steps_to_refill(seconds, prepared["facts"].get("workers") or 0)

    def _sample_round(self) -> Samples:
        seconds = self._worker.call(Requests.sample, count=self._round)["seconds"]
        self.step_s = max(statistics.fmean(seconds["step"]), _SHORTEST_STEP_S)
        return seconds

    @property
    def _may_differ_in_cache(self) -> bool:
        return not isinstance(self._data, FileData) and _source(self._data) != _source(self._other_data)

    def _rest_of_first_epoch(self, steps: int) -> int:
        """Returns these remaining steps of the first epoch if the budget allows them, and else 0.

        A cache may fill on first use, and a training run spends its time in the later epochs.
        """
        share = _FOR_FILLING_A_CACHE if self._may_differ_in_cache else _FOR_WARMING_UP
        if steps * self.step_s <= share * self._timing.budget_s:
            return steps
        if self._may_differ_in_cache:
            self.notes.append(
                "The pairs timed the first epoch, in which a cache that fills on first use gains nothing. "
                "For later epochs, set timing.budget_s to over twice an epoch's seconds."
            )
        return 0

    def _steps_for_unknown_epoch(self) -> int:
        """Returns the untimed steps that may fill the cache of an iterable, whose number of items is unknown."""
        if not self._may_differ_in_cache:
            return 0
        allowed_s = _FOR_AN_UNKNOWN_EPOCH * self._timing.budget_s
        self.notes.append(
            f"Each side loaded for up to {allowed_s:.2g} s before it was timed. If a cache fills on first use and "
            "an epoch takes longer, raise timing.budget_s."
        )
        return min(_MOST_STEPS, math.floor(allowed_s / self.step_s))

    def _steps_to_refill(self, seconds: Samples, workers: int) -> int:
        """Returns the steps after which a loader that is quicker than the model has filled its drained queue.

        Until then its workers load more than the steps use, which slows those down where cores are short.
        """
        if not workers:
            return 0
        loading_s = sum(statistics.fmean(seconds[stage]) for stage in _LOADING_STAGES if stage in seconds) / workers
        if self.step_s < _CLEARLY_LONGER * loading_s:
            return 0
        depth = workers * self._data.prefetch_factor
        return min(depth, math.ceil(depth * loading_s / (self.step_s - loading_s)))

    def _add_epoch_start(self) -> None:
        """Adds to each step its share of an epoch's start, which is all that persistent workers save."""
        figures = self._worker.call(Requests.finish)["figures"] | self._worker.call(Requests.parts_alone)
        if not figures.get("epoch_steps"):
            self.notes.append("The data set has no length, so the start of its epochs is not in the speed-up.")
            return
        share_s = figures["epoch_start_s"] / figures["epoch_steps"]
        self.seconds = [step_s + share_s for step_s in self.seconds]

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def _signal(self, number: signal.Signals) -> None:
        if self._factory.ranks == 1:  # Several never wait for a turn, and may be on other machines.
            signal_groups(self._worker.pids, number)


def _source(data: DataSpec) -> dict[str, object]:
    """Returns the keys that choose a data set, without the loader's."""
    return data.model_dump(exclude=DataSpec.model_fields.keys() - {"source"})
