"""What `tune` found."""

from collections.abc import Iterator

from rich.console import Console

from bench_runner import units
from bench_runner.analysis.advice import Choice
from bench_runner.analysis.settings import ran_on
from bench_runner.analysis.tuning import ASSUMED_CONTEXT_BYTES, Candidate, Tuning, has_failed, memory_needed
from bench_runner.config.variants import typed
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import speedup_text
from bench_runner.report.recommendation import print_how_to_apply
from bench_runner.report.terminal import baseline_text
from bench_runner.status import Status
from bench_runner.store.store import Store


def print_tuning(console: Console, tuning: Tuning, key: str, step: int, most: int, store: Store) -> None:
    def line(candidate: Candidate) -> dict[str, str]:
        cells = {"setting": candidate.name, "probes": str(len(candidate.probes))}
        if candidate.largest and candidate.best:
            at_largest, at_best = candidate.probes[candidate.largest], candidate.probes[candidate.best]
            cells |= {
                f"largest {key}": f"{candidate.largest * step}{' (--max-size)' if candidate.largest == most else ''}",
                "memory": units.size(memory_needed(at_largest)),
                "p99": units.seconds(at_largest["time_p99_s"]),
                "quickest at": str(candidate.best * step),
                "items/s": units.rate(at_best["throughput"]),
            }
        return cells

    def field(name: str) -> Field:
        return Field(name, lambda cells: cells.get(name, ""), is_number=name != "setting")

    headings = ("setting", "probes", f"largest {key}", "memory", "p99", "quickest at", "items/s")
    print_table(console, [field(name) for name in headings], [line(candidate) for candidate in tuning.candidates])
    for candidate in tuning.candidates:
        for text in _explain(candidate, key, step):
            say(console, text)
    say(console)
    if row := tuning.winner:
        choice = Choice(row, False, [row])
        words = filter(None, [f"{key}={row[key]}", typed(choice.variant), choice.setting.label()])
        say(console, f"Best throughput: {' '.join(words)}", "bold")
        figures = f"{units.rate(row['throughput'])} items/s, p99 {units.seconds(row['time_p99_s'])}"
        say(console, f"  In a fresh run: {figures}, {units.size(memory_needed(row))} of memory.")
        if row["verdict"]:
            say(console, f"  Paired with {baseline_text([row])}: {speedup_text(row)}, {row['verdict']}.")
        if row["verified_on"]:
            say(console, f"  Its check on {row['verified_on']}: {row['verification']}.")
        if ran_on(row).is_accelerator and row["context_memory_bytes"] is None:
            say(
                console,
                f"  NVML does not give the CUDA context's size, so {units.size(ASSUMED_CONTEXT_BYTES)} was counted.",
            )
        print_how_to_apply(console, choice, store)
    if tuning.note:
        say(console, tuning.note)


def _explain(candidate: Candidate, key: str, step: int) -> Iterator[str]:
    """Why it was dropped, and the failures that bound its sizes."""
    if candidate.dropped:
        yield f"{candidate.name} was dropped: {candidate.dropped}"
    failed = {size: row for size, row in candidate.probes.items() if has_failed(row)}
    if candidate.smallest is None and len(failed) > 2 and failed[max(failed)]["status"] != Status.UNSUPPORTED:
        yield f"  It failed at each {key} tried, up to {max(failed) * step}. If it needs more, give that {key}."
    for bound, beyond, words in ((candidate.smallest, -1, "starts"), (candidate.largest, 1, "ends")):
        if bound and (row := failed.get(bound + beyond)):
            cause = f"{(bound + beyond) * step} gave {row['status']}: {row['error']}"
            yield f"{candidate.name} {words} at {key}={bound * step}, since {cause}"
