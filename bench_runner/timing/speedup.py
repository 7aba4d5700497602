"""An experiment's speed-up over its baseline, and the memory that it saves."""

import math
from dataclasses import dataclass, field

from bench_runner.config.baseline import baseline_of
from bench_runner.core.columns import set_up_time_s
from bench_runner.core.row import Row
from bench_runner.memory.peak import check_limit
from bench_runner.protocol import Requests, Samples
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.growth import keeps_slowing
from bench_runner.timing.pairing import UNEVEN, Pairing, measure_pairs
from bench_runner.timing.sequential import StoppingRule


@dataclass(frozen=True)
class Speedup:
    """What the comparison with the baseline adds to a row."""

    columns: Row
    warning: str | None = None
    samples: list[Samples] = field(default_factory=list)  # of each pair


_GROWING_BASELINE = Speedup(
    {"baseline_status": Status.OK}, "The baseline's time or memory keeps growing, so there is no speed-up."
)


def measure_speedup(factory: WorkerFactory, row: Row) -> Speedup:
    """Pairs an experiment with its baseline. `row` has its figures alone, and a failure here only leaves a warning."""
    config = baseline_of(factory.config, factory.benchmark)
    with WorkerFactory(config, factory.benchmark, factory.context) as baseline:
        try:
            baseline_peak, keeps_growing = _memory_of(baseline)
        except WorkerFailed as failure:
            reason = "does not fit in memory" if failure.status == Status.OOM else f"failed ({failure})"
            return Speedup({"baseline_status": failure.status}, f"The baseline {reason}, so there is no speed-up.")
        if keeps_growing:
            return _GROWING_BASELINE
        columns: Row = {"baseline_status": Status.OK, "memory_saved_bytes": None}
        if baseline_peak is not None and row["peak_memory_bytes"] is not None:
            columns["memory_saved_bytes"] = baseline_peak - row["peak_memory_bytes"]
        try:
            pairing = measure_pairs(baseline, factory, factory.config.timing, StoppingRule(per_work=True))
        except WorkerFailed as failure:
            return Speedup(columns, f"There is no speed-up, because the paired measurement failed: {failure}")

    if not factory.reads_data and keeps_slowing([of_baseline for of_baseline, _ in pairing.seconds]):
        return _GROWING_BASELINE
    columns |= speedup_columns(pairing)
    set_up_s = set_up_time_s(row)
    if set_up_s and pairing.ratio.verdict == "faster":
        saved_s = row["time_s"] * (1 / pairing.ratio.estimate - 1)  # by each step
        columns["break_even_steps"] = math.ceil(set_up_s / saved_s)
    samples = [{"paired_baseline": a, "paired": b} for a, b in pairing.seconds]
    return Speedup(columns, _warning_about(pairing), samples)


def speedup_columns(pairing: Pairing) -> Row:
    """Returns the columns of a pairing in which A is the baseline."""
    ratio = pairing.ratio
    columns: Row = {
        "speedup": 1 / ratio.estimate,
        "speedup_low": 1 / ratio.high if ratio.high else None,
        "speedup_high": 1 / ratio.low if ratio.low else None,
        "improvement_percent": 100 * (1 - ratio.estimate),
        "verdict": ratio.verdict,
        "paired": pairing.unpaired_because is None,
        "pairs": len(pairing.pairs),
        "baseline_time_s": pairing.time_s(0),
    }
    by_size = pairing.by_size()
    if by_size:
        columns["by_size"] = by_size
    return columns


def _memory_of(baseline: WorkerFactory) -> tuple[int | None, bool]:
    """Returns the baseline's peak memory, and whether it holds more after each step."""
    stage = baseline.config.verify.stage
    if not baseline.options.runs_model:
        return None, False
    if stage == "screen" or (stage and baseline.options.replays_calls):  # The search has measured its baseline already.
        return None, False
    with baseline.worker("the baseline's memory") as worker:
        memory = worker.call(Requests.memory, baseline.build)["columns"]
        check_limit(baseline, memory)
        can_watch_growth = not baseline.reads_data and baseline.ranks == 1
        keeps_growing = can_watch_growth and bool(worker.call(Requests.growth))
    return memory["peak_memory_bytes"], keeps_growing


def _warning_about(pairing: Pairing) -> str | None:
    sentences = []
    if pairing.unpaired_because:
        sentences.append(f"The speed-up is from alternating whole processes. {pairing.unpaired_because}")
    typical = pairing.ratio.typical
    if typical:
        sentences.append(f"{UNEVEN} so the speed-up is of all together. A typical step's is {1 / typical:.2f}x.")
    return " ".join([*sentences, *pairing.notes]) or None
