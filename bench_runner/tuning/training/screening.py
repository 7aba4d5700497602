"""Tries one change after another in short runs, and keeps each that gains."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from bench_runner.core import units
from bench_runner.portable.train_setting import TrainSetting
from bench_runner.run.listener import Listener
from bench_runner.scripts.failures import ScriptError
from bench_runner.tuning.training.candidates import Candidates, may_redraw, rounding_of
from bench_runner.tuning.training.facts import BATCHES
from bench_runner.tuning.training.result import Outcome, Trial
from bench_runner.tuning.training.runs import Replica, TimedTraining
from bench_runner.tuning.training.session import OutOfTime, TrainingSession
from bench_runner.tuning.training.speed import Pair, Window, speedup_by_updates, undisturbed_speedup
from bench_runner.verify.curves.judging import JITTER, data_problem, judge_curves

LEAST_GAIN = 1.03
_LEAST_GAIN_OF_COMPILING = 1.1  # which costs each run some seconds
_SURE_GAIN = 1.2  # or loss, from one pair of runs
_MOST_PAIRS = 3
_SHARE_FOR_LATER_CHANGES = 0.25  # of a budget, which a third pair must leave
_LEAST_COMPILING_S = 30.0
_FORCED_STOP = 1.5  # times its limit, at which a run that is compiling is stopped
_MOST_LOADERS = 2
_LEAST_WAIT = 0.04  # for a loader, as a share of the time
_LEAST_LATER_WAIT = 0.25  # once workers have been tried in vain


@dataclass(frozen=True)
class Screened:
    setting: TrainSetting
    run: TimedTraining
    gain: float = 1.0  # over the one before


class Screening:
    def __init__(self, session: TrainingSession, listener: Listener) -> None:
        self.leader = Screened(TrainSetting(), session.repeat)
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self.first_setup_s: float | None = None  # of the leader, if it compiles
        self._session = session
        self._listener = listener
        self._candidates = Candidates(
            facts=session.facts, limits=session.limits, ranks=session.baseline.ranks, steps=session.proof_steps
        )
        self._jittered: dict[str, TimedTraining] = {}  # by the rounding
        self._fixed_loaders: set[str] = set()

    def run(self) -> None:
        """A starved loader hides every other gain, so it comes first, and again once the model is faster."""
        candidates = self._candidates
        self._screen_loaders(_LEAST_WAIT)
        before_model = self.leader
        self._screen(candidates.tf32)
        self._screen(candidates.autocast)
        self._make_fit()
        self._screen(candidates.allocator)
        for alternatives in (candidates.channels_last, candidates.cudnn_benchmark, candidates.optimizer):
            self._screen(alternatives)
        if self.leader is not before_model:
            were_in_vain = any(trial.setting.loaders for trial in self.trials) and not self.leader.setting.loaders
            self._screen_loaders(_LEAST_LATER_WAIT if were_in_vain else _LEAST_WAIT)
        self._screen(candidates.threads)
        self._screen(candidates.pinning)
        self._screen_compiling()

    def fits(self, run: TimedTraining) -> bool:
        return run.peak_memory_bytes <= (self._session.limits.memory_bytes or math.inf)

    def _screen_loaders(self, least_wait: float) -> None:
        candidates = self._candidates
        for name in candidates.starved_loaders(self.leader.run, least_wait)[:_MOST_LOADERS]:
            leader = self.leader
            alternatives = candidates.workers(leader.setting, name, leader.run)
            self._take_best(setting for setting in alternatives if name not in self._fixed_loaders)
            if name in candidates.starved_loaders(self.leader.run, least_wait) and name not in self._fixed_loaders:
                self._take_best(candidates.prefetching(self.leader.setting, name))

    def _screen_compiling(self) -> None:
        baseline = self._session.baseline
        alternatives = list(self._candidates.compile(self.leader.setting))
        if alternatives and baseline.has_finished and not self._session.limits.modes:
            self.notes.append(
                f"compile was not tried, since it would start anew in each run, and the script ends after "
                f"{units.seconds(baseline.wall_s)}. To try it, give optimize=channels_last,compile."
            )
            return
        before = self.leader
        self._take_best(alternatives)
        if self.leader is not before:
            window = Window.of(self._session.facts, self.leader.setting)
            self.first_setup_s = max(0.0, Pair.of(before.run, self.leader.run, window).setup_s)

    def _make_fit(self) -> None:
        """Takes the cheapest way to fit. Without one there is no answer, so the budget does not hold it back."""
        if self.fits(self.leader.run):
            return
        for setting in self._candidates.memory(self.leader.setting):
            screened = self._measure(setting)
            if screened and self.fits(screened.run):
                self._note(screened, Outcome.KEPT)
                self.leader = screened
                return
            if screened:
                self._note(screened, Outcome.TOO_LARGE)

    def _screen(self, alternatives: Callable[[TrainSetting], Iterable[TrainSetting]]) -> None:
        self._take_best(alternatives(self.leader.setting))

    def _take_best(self, settings: Iterable[TrainSetting]) -> None:
        measured = []
        for setting in settings:
            if setting == self.leader.setting or any(trial.setting == setting for trial in self.trials):
                continue
            least_s = self._session.run_s(self._session.screening_steps)
            if setting.compile:
                least_s += _LEAST_COMPILING_S
            if self._session.for_screening_s < least_s:
                self._note_trial(setting, Outcome.NO_TIME)
                continue
            screened = self._measure(setting)
            if screened and self.fits(self.leader.run) and not self.fits(screened.run):
                self._note(screened, Outcome.TOO_LARGE)
            elif screened:
                measured.append(screened)
        best = max(measured, key=lambda screened: screened.gain, default=None)
        leader = self.leader
        for screened in measured:
            if screened is best:
                screened = self._remeasured(screened)
                if screened.gain >= (_LEAST_GAIN_OF_COMPILING if screened.setting.compile else LEAST_GAIN):
                    leader = screened
            self._note(screened, Outcome.KEPT if screened is leader else Outcome.NO_GAIN)
        self.leader = leader

    def _measure(self, setting: TrainSetting) -> Screened | None:
        """Returns None for a setting that is ruled out."""
        session = self._session
        self._listener.began(f"trying {self._change(setting)}")
        try:
            run = session.tuned(setting, session.screening_steps, session.for_screening_s / _FORCED_STOP)
        except OutOfTime as error:
            self._note_trial(setting, Outcome.NO_TIME if setting.compile else Outcome.NO_GAIN, reason=str(error))
            return None
        except ScriptError as error:
            self._note_trial(setting, Outcome.FAILS, reason=str(error).strip().splitlines()[-1].strip())
            return None
        if run.left_out:
            self._note_trial(setting, Outcome.FAILS, reason=run.left_out[0])
            return None
        screened = Screened(setting, run, self._gain(self.leader.run, run, setting))
        data = self._data_problem(screened)
        if data:
            self._note(screened, Outcome.OTHER_DATA, self._explained(data, screened))
            return None
        curve = self._curve_problem(screened)
        if curve:
            self._note(screened, Outcome.OTHER_CURVE, f"It trains another model: {curve}.")
            return None
        return screened

    def _remeasured(self, screened: Screened) -> Screened:
        """Takes further pairs of runs while the gain may be noise, and the later changes still have time."""
        session = self._session
        steps = session.screening_steps
        if screened.setting.compile or self._is_timed_within_run(screened.setting):
            return screened
        gains = [screened.gain]
        needed_s = 2 * session.run_s(steps)
        while len(gains) < _MOST_PAIRS and _may_be_noise(gains) and session.for_screening_s > needed_s:
            try:
                run = session.tuned(screened.setting, steps)
                leaders_run = session.tuned(self.leader.setting, steps)
            except ScriptError:  # It is not reliable.
                return replace(screened, gain=1.0)
            gains.append(self._gain(leaders_run, run, screened.setting))
            needed_s = 2 * session.run_s(steps) + _SHARE_FOR_LATER_CHANGES * (session.limits.budget_s or 0)
        return replace(screened, gain=statistics.geometric_mean(gains))

    def _gain(self, leaders_run: TimedTraining, run: TimedTraining, setting: TrainSetting) -> float:
        window = Window.of(self._session.facts, setting)
        if setting.loaders != self.leader.setting.loaders:
            return Pair.of(leaders_run, run, window).speedup
        if self._is_timed_within_run(setting):
            return speedup_by_updates(leaders_run, run, window)
        return undisturbed_speedup(leaders_run, run, window)

    def _is_timed_within_run(self, setting: TrainSetting) -> bool:
        return setting.optimizer != self.leader.setting.optimizer and self._session.facts.device_type == "cpu"

    def _data_problem(self, screened: Screened) -> str | None:
        """Data that also changes with the baseline's rounding depends on the model, as in reinforcement learning."""
        session = self._session
        run = screened.run.training
        problem = data_problem(run, session.baseline.training, [session.repeat.training])
        rounding = rounding_of(screened.setting, session.facts)
        if not (problem and rounding) or screened.setting.loaders != self.leader.setting.loaders:
            return problem
        if rounding not in self._jittered:
            replica = Replica(jitter=JITTER[rounding], seed=1, redraws=may_redraw(screened.setting, session.facts))
            self._jittered[rounding] = session.replica(replica, session.screening_steps)
        replicas = [session.repeat.training, self._jittered[rounding].training]
        return data_problem(run, session.baseline.training, replicas)

    def _curve_problem(self, screened: Screened) -> str | None:
        """A setting that rounds differently is judged only in the proof, which has the replicas for that."""
        session = self._session
        run = screened.run.training
        if rounding_of(screened.setting, session.facts) is None:
            return judge_curves(run, session.baseline.training, [session.repeat.training], None).problem
        if not math.isfinite(run.losses[-1]):
            return f"its loss is {run.losses[-1]} at step {run.steps}"
        return None

    def _explained(self, problem: str, screened: Screened) -> str:
        text = f"{problem[0].upper()}{problem[1:]}."
        for name, loader in screened.setting.loaders.items():
            if loader == self.leader.setting.loaders.get(name):
                continue
            self._fixed_loaders.add(name)
            steps = screened.run.steps
            batches, own_batches = (
                {digest for _, digest in run.training.first(steps).data.get(BATCHES.format(name), ())}
                for run in (screened.run, self._session.baseline)
            )
            if batches < own_batches:
                return f"{text} Each worker repeats the data set. Split it by torch.utils.data.get_worker_info()."
            return (
                f"{text} The data set's random numbers or its order depend on the workers. "
                f"If others will do, set this yourself, for the loader at {self._session.facts.loaders[name].place}."
            )
        return text

    def _change(self, setting: TrainSetting) -> str:
        before = self.leader.setting.changes()
        return ", ".join(change for change in setting.changes() if change not in before) or str(setting)

    def _note(self, screened: Screened, outcome: Outcome, reason: str = "") -> None:
        self._note_trial(screened.setting, outcome, reason, screened)

    def _note_trial(
        self, setting: TrainSetting, outcome: Outcome, reason: str = "", screened: Screened | None = None
    ) -> None:
        trial = Trial(setting=setting, change=self._change(setting), outcome=outcome, reason=reason)
        gain = ""
        if screened:
            trial = replace(trial, speedup=screened.gain, peak_memory_bytes=screened.run.peak_memory_bytes)
            gain = f"{screened.gain:.2f}x, "
        self.trials.append(trial)
        self._listener.note(f"{trial.change}: {gain}{outcome}")


def _may_be_noise(gains: list[float]) -> bool:
    reach = math.log(_SURE_GAIN) / math.sqrt(len(gains))
    if len(gains) > 1:
        reach = min(reach, math.log(max(gains) / min(gains)))
    return abs(math.log(statistics.geometric_mean(gains) / LEAST_GAIN)) < reach
