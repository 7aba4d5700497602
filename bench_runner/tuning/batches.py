"""Finds what larger batches give the answer of a search over `generate`.

They are advice and not the answer, since only the user's program can make them. The answer's speed-up is for the
requests as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.tuning.advice import work_rate
from bench_runner.tuning.budget import Budget, OutOfTime, recurring_s
from bench_runner.tuning.candidates import Baseline, Candidate
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.probe import Probe, Prober

_LEAST_GAIN = 1.15  # over the size before. These probes are not paired.


@dataclass(frozen=True)
class LargerBatch:
    name: str  # of the setting
    row: Row
    gain: float  # its throughput over the same setting's with one item in a call
    is_better: bool  # than every smaller batch, and within the limits
    beyond: str | None  # the limit that it breaks, or its status


def try_batches(
    answer: Candidate, sizes: Sequence[int], baseline: Baseline, prober: Prober, limits: Limits, budget: Budget
) -> list[LargerBatch]:
    """Probes the sizes in turn, until one breaks a limit or gains too little, or time runs out."""
    batches: list[LargerBatch] = []
    best_gain = 1.0
    for size in sizes:
        probe = Probe(answer, size, baseline)
        if recurring_s(answer.row) > budget.for_a_probe_s and not prober.is_stored(probe):
            break
        try:
            row = prober.run(probe)
        except OutOfTime:
            break
        beyond = limits.broken_by(row)
        gain = work_rate(row) / work_rate(answer.row) if row["time_s"] else 0.0
        is_better = not beyond and gain >= _LEAST_GAIN * best_gain
        batches.append(LargerBatch(answer.name, row, gain, is_better, beyond))
        if not is_better:
            break
        best_gain = gain
    return batches
