"""An experiment's speed-up over its baseline, and the memory that it saves."""

import math
from dataclasses import dataclass, field

from bench_runner.config.baseline import baseline_of
from bench_runner.core.columns import Figures, set_up_time_s
from bench_runner.memory.peak import check_limit
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.growth import keeps_slowing
from bench_runner.timing.pairing import UNEVEN, Pairing, measure_pairs
from bench_runner.timing.sequential import StoppingRule


@dataclass(frozen=True)
class Speedup:
    values: Figures
    warning: str | None = None
    samples: list[dict[str, list[float]]] = field(default_factory=list)


_GROWING_BASELINE = Speedup(
    {"baseline_status": Status.OK}, "The baseline's time or memory keeps growing, so there is no speed-up."
)


def measure_speedup(subject: WorkerFactory, own: Figures) -> Speedup:
    """`own` has the figures that the subject gave alone. Nothing that fails here costs it those."""
    with WorkerFactory(baseline_of(subject.config, subject.benchmark), subject.benchmark, subject.site) as baseline:
        try:
            with baseline.worker("the baseline's memory") as worker:
                check_limit(baseline, memory := worker.call(Requests.memory, baseline.build)["columns"])
                peak = memory["peak_memory_bytes"]
                grows = not baseline.reads_data and baseline.ranks == 1 and worker.call(Requests.growth)
        except WorkerFailed as failure:
            cause = "does not fit in memory" if failure.status == Status.OOM else f"failed ({failure})"
            return Speedup({"baseline_status": failure.status}, f"The baseline {cause}, so there is no speed-up.")
        if grows:
            return _GROWING_BASELINE
        saved = None if None in (peak, own["peak_memory_bytes"]) else peak - own["peak_memory_bytes"]
        values = {"baseline_status": Status.OK, "memory_saved_bytes": saved}
        try:
            pairing = measure_pairs(baseline, subject, subject.config.timing, StoppingRule(per_work=True))
        except WorkerFailed as failure:
            return Speedup(values, f"There is no speed-up, because the paired measurement failed: {failure}")

    if not subject.reads_data and keeps_slowing([theirs for theirs, _ in pairing.seconds]):
        return _GROWING_BASELINE
    ratio = pairing.ratio
    values |= speedup_columns(pairing)
    if (set_up_s := set_up_time_s(own)) and ratio.verdict == "faster":
        values["break_even_steps"] = math.ceil(set_up_s / (own["time_s"] * (1 / ratio.estimate - 1)))
    warnings = [
        pairing.unpaired_because and f"The speed-up is from alternating whole processes. {pairing.unpaired_because}",
        ratio.typical and f"{UNEVEN} so the speed-up is of all together. A typical step's is {1 / ratio.typical:.2f}x.",
    ]
    warning = " ".join(str(text) for text in warnings if text) or None
    return Speedup(values, warning, [{"paired_baseline": theirs, "paired": ours} for theirs, ours in pairing.seconds])


def speedup_columns(pairing: Pairing) -> Figures:
    ratio = pairing.ratio
    return {
        "speedup": 1 / ratio.estimate,
        "speedup_low": ratio.high and 1 / ratio.high,
        "speedup_high": ratio.low and 1 / ratio.low,
        "improvement_percent": 100 * (1 - ratio.estimate),
        "verdict": ratio.verdict,
        "paired": pairing.unpaired_because is None,
        "pairs": len(pairing.pairs),
        "baseline_time_s": pairing.time_s(0),
    }
