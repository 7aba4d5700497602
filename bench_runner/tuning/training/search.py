"""Finds a training script's setting, and proves it: the same curve, and a gain in interleaved runs."""

from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.portable.train_setting import TrainSetting
from bench_runner.run.listener import Listener
from bench_runner.scripts.failures import ScriptError
from bench_runner.tuning.training.candidates import gentler, may_redraw, rounding_of
from bench_runner.tuning.training.result import TrainingResult
from bench_runner.tuning.training.runs import Replica, TimedTraining
from bench_runner.tuning.training.screening import LEAST_GAIN, Screening
from bench_runner.tuning.training.session import TrainingSession
from bench_runner.tuning.training.speed import Pair, TrainingClaim, Window
from bench_runner.verify.curves.judging import JITTER, REPLICAS, CurveVerdict, judge_curves

_MOST_PAIRS = 6
_NARROW = 1.1  # Further pairs are taken while the interval is wider, and there is time.


@dataclass(frozen=True)
class _Proof:
    claim: TrainingClaim
    curve: CurveVerdict
    is_always_faster: bool


def search(session: TrainingSession, listener: Listener) -> TrainingResult:
    step_s = Pair.of(session.baseline, session.baseline, Window.of(session.facts, TrainSetting())).plain_step_s
    listener.note(f"The script takes {units.rate(1 / step_s)} steps a second. Trying changes in short runs.")
    screening = Screening(session, listener)
    screening.run()
    result = TrainingResult(
        facts=session.facts,
        target=session.target,
        baseline_steps_per_s=1 / step_s,
        trials=screening.trials,
        notes=screening.notes,
    )
    if screening.fits(screening.leader.run):
        _confirm(session, screening, result, listener)
    limit_bytes = session.limits.memory_bytes
    if limit_bytes and not result.claim and not screening.fits(session.repeat):
        peaks = [session.repeat.peak_memory_bytes, *filter(None, (trial.peak_memory_bytes for trial in result.trials))]
        result.problem = (
            f"No setting was proven to train in {units.size(limit_bytes)}. "
            f"The script's peak is {units.size(peaks[0])}, and the smallest was {units.size(min(peaks))}."
        )
    if not session.facts.modules:
        result.notes.append("The script's model is not called as an nn.Module, so only its loaders can be changed.")
    result.runs = session.runs
    result.elapsed_s = session.elapsed_s
    return result


def _confirm(session: TrainingSession, screening: Screening, result: TrainingResult, listener: Listener) -> None:
    """Gives the result the leader, or what is left of it once the changes that fail the proof are dropped."""
    setting: TrainSetting | None = screening.leader.setting
    while setting and setting.changes():
        first_setup_s = screening.first_setup_s if setting.compile else None
        try:
            proof = _prove(session, setting, first_setup_s, listener)
        except ScriptError as error:
            result.notes.append(f"With {setting}, a longer run failed: {str(error).strip().splitlines()[-1].strip()}")
        else:
            if not proof.curve.problem:
                _take_if_better(session, setting, proof, result)
                return
            result.refused_curves.append((setting, proof.curve))
            result.notes.append(f"With {setting}, the script trains another model: {proof.curve.problem}.")
        listener.note(result.notes[-1])
        setting = gentler(setting)
        if setting and setting.changes() and session.left_s < 2 * REPLICAS * session.run_s(session.screening_steps):
            result.notes.append(f"No time was left to prove the rest, {setting}. Raise --budget.")
            return


def _take_if_better(session: TrainingSession, setting: TrainSetting, proof: _Proof, result: TrainingResult) -> None:
    claim = proof.claim
    limit_bytes = session.limits.memory_bytes
    is_needed = limit_bytes and claim.baseline_peak_memory_bytes > limit_bytes
    is_faster = claim.speedup >= LEAST_GAIN and (claim.verdict == "faster" or proof.is_always_faster)
    if limit_bytes and claim.peak_memory_bytes > limit_bytes:
        result.notes.append(f"With {setting}, a longer run took {units.size(claim.peak_memory_bytes)}.")
    elif is_faster or is_needed:
        result.setting = setting
        result.claim = claim
        result.curve = proof.curve
    else:
        result.notes.append(f"With {setting}, longer runs were {claim.speedup:.2f}x as fast, which is no sure gain.")


def _prove(session: TrainingSession, setting: TrainSetting, first_setup_s: float | None, listener: Listener) -> _Proof:
    """The plain side of each pair is also a replica of the baseline. The order is ABBA, against a drifting machine."""
    affordable = session.steps_within(session.left_s / (2 * REPLICAS))
    steps = min(session.proof_steps, max(session.screening_steps, affordable))
    rounding = rounding_of(setting, session.facts)
    window = Window.of(session.facts, setting)
    listener.note(f"Proving {setting}, over {steps:,} steps.")
    listener.began("proving the setting")
    runs: list[tuple[TimedTraining, TimedTraining]] = []

    def add_pair() -> None:
        replica = Replica(jitter=JITTER[rounding], seed=len(runs) + 1, redraws=may_redraw(setting, session.facts))
        if len(runs) % 2:
            plain = session.replica(replica, steps)
            fast = session.tuned(setting, steps)
        else:
            fast = session.tuned(setting, steps)
            plain = session.replica(replica, steps)
        runs.append((plain, fast))
        listener.note(f"Pair {len(runs)}: {Pair.of(plain, fast, window).speedup:.2f}x")

    start_s = session.elapsed_s
    for _ in range(REPLICAS):
        add_pair()
    pair_s = (session.elapsed_s - start_s) / REPLICAS
    replicas = [plain.training for plain, _ in runs]
    curve = judge_curves(runs[0][1].training, session.baseline.training, replicas, rounding)
    claim = TrainingClaim.of(runs, window, first_setup_s)
    while not curve.problem and len(runs) < _MOST_PAIRS and session.left_s > 1.2 * pair_s and _is_wide(claim):
        add_pair()
        claim = TrainingClaim.of(runs, window, first_setup_s)
    return _Proof(claim, curve, is_always_faster=all(Pair.of(*pair, window).speedup > 1 for pair in runs))


def _is_wide(claim: TrainingClaim) -> bool:
    return not (claim.speedup_low and claim.speedup_high) or claim.speedup_high > _NARROW * claim.speedup_low
