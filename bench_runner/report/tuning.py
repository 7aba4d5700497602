"""Prints what `tune` found."""

from collections.abc import Iterator

from rich.console import Console

from bench_runner.config.variants import as_typed
from bench_runner.core import units
from bench_runner.core.row import Row, value_of
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import ASSUMED_CONTEXT_BYTES
from bench_runner.memory.need import device_memory, memory_needed
from bench_runner.report import front
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import quality_text, speedup_text
from bench_runner.report.recommendation import print_how_to_apply
from bench_runner.report.terminal import baseline_text
from bench_runner.status import Status
from bench_runner.store.settings import ran_on
from bench_runner.store.store import Store
from bench_runner.tuning.advice import Choice
from bench_runner.tuning.candidates import Candidate, DropCause, Skip
from bench_runner.tuning.limits import has_failed
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.result import TuneResult
from bench_runner.tuning.stage import stage_of

Cells = dict[str, str]  # a line of the table, by heading


def print_tuning(console: Console, result: TuneResult, plan: SearchPlan, answer: Tree, store: Store) -> None:
    """`answer` is the result as it is stored. The table of the front is made from that, as the HTML report's is."""
    _print_tried(console, result, plan)
    _print_skipped(console, result)
    if len(result.front) > 1:
        _print_front(console, result, answer)
    say(console)
    if result.winner:
        _print_winner(console, result.winner, plan, store)
    for text in filter(None, [result.note, *result.hints]):
        say(console, text)


def _print_tried(console: Console, result: TuneResult, plan: SearchPlan) -> None:
    def field(heading: str) -> Field[Cells]:
        return Field(heading, lambda cells: cells.get(heading, ""), is_number=heading != "setting")

    headings = ["setting", "probes", f"largest {plan.key}", "memory", "process", "p99"]
    headings += ["quickest at", "items/s", "x real time", "speed-up"]
    tried = [candidate for candidate in result.candidates if not candidate.skipped]
    print_table(console, [field(heading) for heading in headings], [_cells(candidate, plan) for candidate in tried])
    for candidate in tried:
        for text in _explain(candidate, plan):
            say(console, text)


def _cells(candidate: Candidate, plan: SearchPlan) -> Cells:
    cells = {"setting": candidate.name, "probes": str(len(candidate.probes))}
    if candidate.largest:
        largest = str(candidate.largest * plan.step)
        if candidate.largest == plan.most:
            largest += " (--max-size)"
        cells[f"largest {plan.key}"] = largest
    if not candidate.best:
        return cells
    at_largest = candidate.probes[candidate.largest or candidate.best]
    cells["memory"] = units.size(device_memory(at_largest))
    if plan.limits.memory_bytes and not ran_on(at_largest).is_accelerator:
        cells["process"] = units.size(memory_needed(at_largest))
    cells["quickest at"] = str(candidate.best * plan.step)
    cells["speed-up"] = f"{candidate.gain:.2f}x"
    if plan.benchmark == "track":
        cells["x real time"] = units.rate(candidate.row["realtime_factor"] or 0)
    else:
        cells["p99"] = units.seconds(at_largest["time_p99_s"])
        cells["items/s"] = units.rate(candidate.row["throughput"])
    return cells


def _explain(candidate: Candidate, plan: SearchPlan) -> Iterator[str]:
    """Yields why a candidate was dropped, and the failures that bound its sizes."""
    if candidate.dropped and candidate.dropped.cause is not DropCause.CLEARLY_SLOWER:  # which the table shows
        yield f"{candidate.name} was dropped: {candidate.dropped.text}"
    failed = {size: row for size, row in candidate.probes.items() if has_failed(row)}
    if candidate.smallest is None and len(failed) > 2 and failed[max(failed)]["status"] != Status.UNSUPPORTED:
        key = plan.key
        yield f"  It failed at each {key} tried, up to {max(failed) * plan.step}. If it needs more, give that {key}."
    for bound, outward, verb in ((candidate.smallest, -1, "starts"), (candidate.largest, 1, "ends")):
        if bound and bound + outward in failed:
            row = failed[bound + outward]
            cause = f"{(bound + outward) * plan.step} gave {row['status']}: {row['error']}"
            yield f"{candidate.name} {verb} at {plan.sizes.label(bound)}, since {cause}"


def _print_skipped(console: Console, result: TuneResult) -> None:
    names_by_reason: dict[Skip, list[str]] = {}
    for candidate in result.candidates:
        if candidate.skipped:
            names_by_reason.setdefault(candidate.skipped, []).append(candidate.name)
    for reason, names in names_by_reason.items():
        say(console, f"Not tried, since {reason}: {', '.join(dict.fromkeys(names))}.")


def _print_front(console: Console, result: TuneResult, answer: Tree) -> None:
    say(console, "\nSpeed against quality and memory", "bold")
    print_table(console, front.fields_of(answer), answer["front"], may_drop=False)
    for point in result.front:
        objection = point.objection
        if objection:
            remedy = f"To take it, add {objection.as_flags()}" if objection.limits else objection.remedy
            say(console, f"{point.name} is not chosen, since {objection.reason}. {remedy}")
    say(console, "All but the answer are from one quick probe. `bench-runner export SIGNATURE` proves another point.")


def _print_winner(console: Console, row: Row, plan: SearchPlan, store: Store) -> None:
    choice = Choice(row, is_baseline=False, group=[row])
    words = [f"{plan.key}={value_of(row, plan.key)}", as_typed(choice.variant), choice.setting.label()]
    say(console, f"Best throughput: {' '.join(filter(None, words))}", "bold")
    for line in _evidence(row):
        say(console, f"  {line}")
    if not plan.out:
        print_how_to_apply(console, choice, store)


def _evidence(row: Row) -> Iterator[str]:
    """Yields what the answer's run measured: its speed and memory, its pairs and its check."""
    run = "a fresh run" if stage_of(row) else "its probe"
    if row["benchmark"] == "track":
        speed = f"{units.rate(row['realtime_factor'] or 0)} times real time on {row['track_s']:.3g} s"
    else:
        speed = f"{units.rate(row['throughput'])} items/s, p99 {units.seconds(row['time_p99_s'])}"
    memory = f"{units.size(device_memory(row))} of memory"
    if not ran_on(row).is_accelerator:
        memory += f", and {units.size(memory_needed(row))} with its process"
    yield f"In {run}: {speed}, {memory}."
    if row["verdict"]:
        yield f"Paired with {baseline_text([row])}: {speedup_text(row)}, {row['verdict']}."
    if row["verified_on"]:
        loss = ", ".join(filter(None, [f"relative error {row['relative_error']:.1e}", quality_text(row)]))
        yield f"Its check on {row['verified_on']}: {row['verification']}. On input that the search did not use: {loss}."
    for warning in (row["warnings"] or "").splitlines():
        yield f"Warning: {warning}"
    if ran_on(row).is_accelerator and row["context_memory_bytes"] is None:
        yield f"NVML does not give the CUDA context's size, so {units.size(ASSUMED_CONTEXT_BYTES)} was counted."
