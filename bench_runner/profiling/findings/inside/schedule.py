"""Decides which trials a call site needs, and runs them within a small part of the run's time."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from bench_runner.profiling.findings.inside.cores import available_cores
from bench_runner.profiling.findings.inside.forked import CAN_FORK, run_forked
from bench_runner.profiling.findings.inside.sites import EXAMPLES, SiteLog
from bench_runner.profiling.findings.inside.trials import ENOUGH_S, Outcome, Replay, batch_size_to_try
from bench_runner.profiling.findings.observed import Saving

_FIRST_ALLOWANCE_S = 2.0
_PART_OF_RUN = 0.15
_SETTLING_S = 0.3  # after a site's first call, in which its backward passes and its workers' load show
_PATIENCE_S = 2.0  # after which a site is tried with fewer examples
_LEAST_PART_OF_CALLS = 0.03
_CALLS_IN_A_TRIAL = 9
_LONGEST_CALL_THAT_THREADS_HARM_S = 0.02
_LONGEST_CALL_TO_REPEAT_S = 0.05
_LEAST_PADDING = 0.25


@dataclass(frozen=True)
class _Trial:
    run: Callable[[Replay], Outcome]
    calls: float = _CALLS_IN_A_TRIAL  # its cost, in calls like the example


class TrialSchedule:
    def __init__(self, free_cores: Callable[[], float]) -> None:
        """`free_cores` returns the cores that other ranks and loader workers leave to this process."""
        self._free_cores = free_cores
        self._spent_s = 0.0

    def due(self, logs: list[SiteLog], *, is_ending: bool = False) -> list[SiteLog]:
        """Returns the sites whose trials can run now, the costliest first."""
        waiting = [log for log in logs if log.examples and (is_ending or _is_ripe(log))]
        if not waiting or not CAN_FORK:
            return []
        least_s = _LEAST_PART_OF_CALLS * sum(log.site.time_s for log in logs)
        allowance_s = self._allowance_s(logs)
        due = []
        for log in waiting:
            if log.site.time_s < least_s and not log.site.is_training:
                continue
            trials = self._trials(log)
            if not trials:
                log.release()
            elif _cost_s(log, trials[:1]) <= allowance_s:
                due.append(log)
        return sorted(due, key=lambda log: -log.site.time_s)

    def run(self, logs: list[SiteLog], *, is_ending: bool = False) -> None:
        for log in self.due(logs, is_ending=is_ending):
            began_s = time.monotonic()
            trials = self._trials(log)
            allowance_s = self._allowance_s(logs)
            if trials and _cost_s(log, trials[:1]) <= allowance_s:
                _try(log, trials, limit_s=1.5 * allowance_s)
            self._spent_s += time.monotonic() - began_s

    def _allowance_s(self, logs: list[SiteLog]) -> float:
        run_s = time.monotonic() - min(log.began_s for log in logs)
        return _FIRST_ALLOWANCE_S + _PART_OF_RUN * run_s - self._spent_s

    def _trials(self, log: SiteLog) -> list[_Trial]:
        site = log.site
        call_s = log.examples[0].duration_s
        trials = []
        threads = max(1, math.floor(self._free_cores() + 0.5))
        if site.threads > available_cores() and call_s < _LONGEST_CALL_TO_REPEAT_S:
            trials.append(_Trial(functools.partial(Replay.try_threads, threads=threads, needs_free_cores=False)))
        elif site.threads > threads:
            trials.append(_Trial(functools.partial(Replay.try_threads_against_script, threads=threads), calls=2))
        padding = log.padding.summary()
        if padding is not None and padding.fraction >= _LEAST_PADDING:
            trials.append(_Trial(functools.partial(Replay.try_without_padding, fraction=padding.fraction)))
        if site.single_calls > site.sampled_calls / 2 and site.calls > 2 * site.update_rounds:
            # An item of a batch costs less than a call of its own, or else the trial may as well be cut short.
            trials.append(_Trial(Replay.try_batch, calls=_CALLS_IN_A_TRIAL + 2 * batch_size_to_try(call_s)))
        if site.unused_graphs:
            trials.append(_Trial(Replay.try_no_grad))
        if site.is_training and (site.unused_graphs or not site.is_trained):
            trials.append(_Trial(Replay.try_eval_mode))
        if 1 < site.threads <= threads and call_s < _LONGEST_CALL_THAT_THREADS_HARM_S:
            half = site.threads // 2
            trials.append(_Trial(functools.partial(Replay.try_threads, threads=half, needs_free_cores=True)))
        if site.detects_anomalies:
            trials.append(_Trial(Replay.try_no_anomaly_detection))
        return trials


def _is_ripe(log: SiteLog) -> bool:
    age_s = time.monotonic() - log.began_s
    return age_s > _PATIENCE_S or (age_s > _SETTLING_S and len(log.examples) == EXAMPLES)


def _cost_s(log: SiteLog, trials: list[_Trial]) -> float:
    step_s = min(example.duration_s for example in log.examples)
    if log.site.is_trained:
        step_s *= 3
    return sum(max(ENOUGH_S, trial.calls * step_s) for trial in trials)


def _try(log: SiteLog, trials: list[_Trial], limit_s: float) -> None:
    examples = sorted(log.examples, key=lambda example: (example.elements, example.duration_s))
    example = examples[len(examples) // 2]
    module = example.module()
    if module is None:  # Asking a compiled module for its truth raises.
        module = log.module()
    if module is None:
        log.examples = []
        return
    log.release()
    # A forked copy would write to the same shared memory as the script.
    if any(tensor.is_shared() for tensor in (*module.parameters(), *module.buffers())):
        return
    runs = [trial.run for trial in trials]
    outcome = run_forked(lambda: Replay(example, module, log.modes, log.site).run(runs), limit_s)
    for name, value in outcome.items():
        if isinstance(value, dict):
            value = Saving(**value)
        setattr(log.site.trials, name, value)
