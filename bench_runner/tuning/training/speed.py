"""Compares the speed of training runs over the same steps."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from bench_runner.core.row import Verdict
from bench_runner.portable.train_setting import LoaderSetting, TrainSetting
from bench_runner.timing.verdict import Ratio
from bench_runner.tuning.training.facts import TrainingFacts
from bench_runner.tuning.training.runs import TimedTraining

_WARM_UP_STEPS = 3


class Window(NamedTuple):
    """Which of a run's steps are timed."""

    warm_up: int  # Workers fill their queue during the slow first steps, and it must drain.
    round: int  # They deliver together, so only whole rounds show their pace.

    @classmethod
    def of(cls, facts: TrainingFacts, setting: TrainSetting) -> Self:
        queued = 0
        rounds = [1]
        for name, loader in facts.loaders.items():
            changes = setting.loaders.get(name, LoaderSetting()).changes()
            workers = max(loader.workers, changes.get("num_workers", 0))
            queued = max(queued, workers * changes.get("prefetch_factor", loader.prefetch_factor or 2))
            rounds.append(workers)
        return cls(_WARM_UP_STEPS + queued, max(rounds))

    def steps(self, plain: TimedTraining, fast: TimedTraining) -> Sequence[int]:
        last = min(plain.steps, fast.steps)
        count = last - min(self.warm_up, last // 2)
        if count > self.round:
            count -= count % self.round
        later = range(last - count + 1, last + 1)
        compiling = {*plain.compiling_steps, *fast.compiling_steps}
        return [step for step in later if step not in compiling] or later


class Pair(NamedTuple):
    """A step's time includes all that the script does between two updates, such as validating and saving."""

    plain_step_s: float
    fast_step_s: float
    setup_s: float  # what the fast run took once, beyond what the plain one did
    steps: int

    @classmethod
    def of(cls, plain: TimedTraining, fast: TimedTraining, window: Window) -> Self:
        last = min(plain.steps, fast.steps)
        timed = window.steps(plain, fast)

        def step_s(run: TimedTraining) -> float:
            return _mean_step_s(run, timed)

        def once_s(run: TimedTraining) -> float:
            return run.ends_s[last - 1] - last * step_s(run)

        return cls(step_s(plain), step_s(fast), setup_s=once_s(fast) - once_s(plain), steps=last)

    @property
    def speedup(self) -> float:
        return self.plain_step_s / self.fast_step_s


def undisturbed_speedup(plain: TimedTraining, fast: TimedTraining, window: Window) -> float:
    """Compares the quicker blocks of steps, since a burst of noise can outweigh a gain in a short run.

    It leaves out what is rare, such as an epoch's start. A block is as long as the warm-up, and so outlasts a queue.
    """
    timed = window.steps(plain, fast)
    length = window.round * math.ceil(window.warm_up / window.round)
    blocks = [timed[start : start + length] for start in range(0, max(1, len(timed) - length + 1), length)]
    plain_s, fast_s = (sorted(_mean_step_s(run, block) for block in blocks)[len(blocks) // 4] for run in (plain, fast))
    return plain_s / fast_s


def speedup_by_updates(plain: TimedTraining, fast: TimedTraining, window: Window) -> float:
    """Compares runs on a CPU that differ in their optimizer alone. The rest of a step cancels the machine's drift."""
    timed = window.steps(plain, fast)

    def share_of_rest(run: TimedTraining) -> float:
        update_s = statistics.fmean(run.updates_s[step - 1] - run.updates_s[step - 2] for step in timed)
        return 1 - update_s / _mean_step_s(run, timed)

    return share_of_rest(fast) / share_of_rest(plain)


def _mean_step_s(run: TimedTraining, steps: Sequence[int]) -> float:
    return statistics.fmean(run.ends_s[step - 1] - run.ends_s[step - 2] for step in steps)


@dataclass(frozen=True, kw_only=True)
class TrainingClaim:
    """Its fields are the keys of `script` in `tune --format json`."""

    speedup: float
    speedup_low: float | None
    speedup_high: float | None
    verdict: Verdict
    pairs: int
    steps: int  # of each run
    steps_per_s: float
    baseline_steps_per_s: float
    setup_s: float  # that each run adds once, with the compiler's cache filled
    pays_after_steps: int | None  # None if it never does
    first_setup_s: float | None  # the same two, in the first run that compiled
    first_pays_after_steps: int | None
    peak_memory_bytes: int
    baseline_peak_memory_bytes: int

    @classmethod
    def of(
        cls, runs: Sequence[tuple[TimedTraining, TimedTraining]], window: Window, first_setup_s: float | None
    ) -> Self:
        """`runs` are pairs of a plain and a fast run."""
        pairs = [Pair.of(plain, fast, window) for plain, fast in runs]
        ratio = Ratio.of_pairs([1 / pair.speedup for pair in pairs])
        plain_step_s = statistics.geometric_mean(pair.plain_step_s for pair in pairs)
        saved_s = plain_step_s * (1 - ratio.estimate)
        setup_s = max(0.0, statistics.median(pair.setup_s for pair in pairs))

        def steps_to_pay(once_s: float | None) -> int | None:
            if once_s is None or saved_s <= 0:
                return None
            return math.ceil(once_s / saved_s)

        return cls(
            speedup=1 / ratio.estimate,
            speedup_low=ratio.high and 1 / ratio.high,
            speedup_high=ratio.low and 1 / ratio.low,
            verdict=ratio.verdict,
            pairs=len(pairs),
            steps=min(pair.steps for pair in pairs),
            steps_per_s=1 / (plain_step_s * ratio.estimate),
            baseline_steps_per_s=1 / plain_step_s,
            setup_s=setup_s,
            pays_after_steps=steps_to_pay(setup_s),
            first_setup_s=first_setup_s,
            first_pays_after_steps=steps_to_pay(first_setup_s),
            peak_memory_bytes=max(fast.peak_memory_bytes for _, fast in runs),
            baseline_peak_memory_bytes=min(plain.peak_memory_bytes for plain, _ in runs),
        )
