"""The steps of one live comparison: each side alone, the check of B, interleaved timing, and a regression's profile."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench_runner.comparing.comparison import Comparison, memory_ratio
from bench_runner.comparing.culprits import larger_parts, slower_parts
from bench_runner.comparing.live_side import LiveSide
from bench_runner.comparing.profiling import interleaved_profiles
from bench_runner.config.baseline import data_variant_of, on_one_rank, variant_of, without_data_variants
from bench_runner.config.config import Timing
from bench_runner.core.row import Row
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.pairing import UNEVEN, Pairing, measure_pairs
from bench_runner.timing.sequential import StoppingRule
from bench_runner.verify.samples.check import verify_samples
from bench_runner.verify.verification import verify

_BUSY_SHARE = 0.25
_FEW_STEPS = 10


def measure_sides(
    side_a: LiveSide, side_b: LiveSide, log: Path, rule: StoppingRule | None, explains: bool
) -> Comparison:
    """With no rule, nothing is timed. A side that fails ends the comparison, whose notes then say why."""
    timing = max(side_a.config.timing, side_b.config.timing, key=lambda timing: timing.budget_s)
    timeout_s = side_a.config.timeout_s
    deadline = Deadline(timeout_s and timeout_s + timing.budget_s)
    with side_a.worker_factory(log, deadline) as factory_a, side_b.worker_factory(log, deadline) as factory_b:
        solo_a = side_a.run_solo(factory_a)
        solo_b = side_b.run_solo(factory_b)
        a = solo_a.row
        b = solo_b.row
        notes = [*solo_a.notes, *solo_b.notes]
        if explains and rule and b["status"] == Status.OK:
            b = _with_check(a, b, factory_a, factory_b, notes)
        notes += [f"{name}: {row['status']}: {row['error']}" for name, row in (("A", a), ("B", b)) if row["error"]]
        code_differed = side_a.row["source_files"] != side_b.row["source_files"]
        code_is_same = a["source_files"] and a["source_files"] == b["source_files"]
        if code_differed and code_is_same and not side_a.origin:
            notes.append(
                "The stored runs had different code, but both sides now run the same. Give --a-ref or --a-checkout."
            )
        comparison = Comparison(a, b, notes=notes, code_a=solo_a.code, code_b=solo_b.code)
        if a["status"] != Status.OK or b["status"] != Status.OK:
            return comparison

        comparison = replace(comparison, memory_ratio=memory_ratio(a, b))
        if rule:
            comparison = _with_times(comparison, factory_a, factory_b, timing, rule)
        if explains and factory_a.options.runs_model and factory_a.ranks == 1:
            comparison = _with_culprits(comparison, factory_a, factory_b, rule.limit if rule else None)
        return comparison


def _with_check(a: Row, b: Row, factory_a: WorkerFactory, factory_b: WorkerFactory, notes: list[str]) -> Row:
    """B's row, failed if its setting now gives another output than its own eager fp32. Speed is then no gain."""
    failure = _failed_check(factory_b, b)
    if not failure:
        return b
    # Whoever switched the check off may know that it fails, or cannot run.
    if not factory_b.config.verify.enabled and (a["status"] != Status.OK or _failed_check(factory_a, a)):
        notes.append(f"Both sides fail their check, which is switched off: {failure['error']}")
        return b
    return b | failure


def _failed_check(factory: WorkerFactory, row: Row) -> Row | None:
    """Checks a side's output. Returns the `status` and `error` of a failure, or None."""
    benchmark = factory.benchmark
    if data_variant_of(factory.config, benchmark):
        of_samples = verify_samples(factory)
        if of_samples.problem:
            return {"status": of_samples.status, "error": of_samples.problem}
    config = without_data_variants(factory.config)
    differs = config.has_step_settings or variant_of(config, benchmark) or not config.setting.is_out_of_the_box
    if not (factory.options.verifies and differs):
        return None
    with WorkerFactory(on_one_rank(config, benchmark, row["threads"]), benchmark, factory.context) as single_rank:
        verification = verify(single_rank if factory.ranks > 1 else factory, row)
    if not verification.problem:
        return None
    return {"status": verification.status, "error": verification.problem}


def _with_times(
    comparison: Comparison, factory_a: WorkerFactory, factory_b: WorkerFactory, timing: Timing, rule: StoppingRule
) -> Comparison:
    assert comparison.b
    try:
        pairing = measure_pairs(factory_a, factory_b, timing, rule)
    except WorkerFailed as failure:
        failed_b = comparison.b | {"status": failure.status, "error": str(failure)}
        return replace(comparison, b=failed_b, memory_ratio=None, notes=[*comparison.notes, str(failure)])
    return replace(
        comparison,
        a=comparison.a | {"time_s": pairing.time_s(0)},
        b=comparison.b | {"time_s": pairing.time_s(1)},
        ratio=pairing.ratio,
        paired=pairing.unpaired_because is None,
        notes=[*comparison.notes, *_pairing_notes(pairing)],
        pair_ratios=[pair.total if pairing.ratio.typical else pair.typical for pair in pairing.pairs],
    )


def _pairing_notes(pairing: Pairing) -> Iterator[str]:
    if pairing.unpaired_because:
        yield pairing.unpaired_because
    yield from pairing.notes
    if pairing.ratio.typical:
        yield f"{UNEVEN} so B/A is of all together. A typical step's is {pairing.ratio.typical:.3f}."
    if pairing.disturbed_share > _BUSY_SHARE:
        yield "Other programs were using the cores. The time that they took is left out."
    steps = max(len(seconds_a) for seconds_a, _ in pairing.seconds)
    if steps < _FEW_STEPS:
        yield f"Each process took at most {steps} timed steps, so a step that is slow less often could not be seen."


def _with_culprits(
    comparison: Comparison, factory_a: WorkerFactory, factory_b: WorkerFactory, limit: float | None
) -> Comparison:
    """If B has regressed, profiles both sides and adds the modules and operators that account for it."""
    assert comparison.b
    a = comparison.a
    b = comparison.b
    ratio = comparison.ratio
    is_slower = comparison.is_slower(limit or 0)
    needs_more_memory = comparison.needs_more_memory(limit)
    if not (is_slower or needs_more_memory):
        return comparison
    try:
        rounds = interleaved_profiles(
            factory_a, factory_b, step_s=a["time_s"] if is_slower else None, is_uneven=bool(ratio and ratio.typical)
        )
    except WorkerFailed as failure:
        return replace(comparison, notes=[*comparison.notes, f"The profile that would explain it failed: {failure}"])
    culprits = []
    if ratio and is_slower:
        culprits += slower_parts(rounds, added_s=a["time_s"] * (ratio.estimate - 1))
    if needs_more_memory:
        assert a["peak_memory_bytes"] and b["peak_memory_bytes"]
        added_bytes = b["peak_memory_bytes"] - a["peak_memory_bytes"]
        culprits += larger_parts(rounds, a["memory_parts"] or {}, b["memory_parts"] or {}, added_bytes)
    return replace(comparison, culprits=culprits)
