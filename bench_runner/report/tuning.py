"""What `tune` found."""

from collections.abc import Iterator

from rich.console import Console

from bench_runner.config.variants import typed
from bench_runner.core import units
from bench_runner.core.row import Row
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
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.limits import has_failed
from bench_runner.tuning.options import Search
from bench_runner.tuning.search import CLEARLY_SLOWER, Tuning


def print_tuning(console: Console, tuning: Tuning, search: Search, answer: Tree, store: Store) -> None:
    _print_candidates(console, tuning, search)
    skipped: dict[str, list[str]] = {}
    for name, reason in answer["skipped"].items():
        skipped.setdefault(reason, []).append(name)
    for reason, names in skipped.items():
        say(console, f"Not tried, since {reason}: {', '.join(names)}.")
    if len(answer["front"]) > 1:
        say(console, "\nSpeed against quality and memory", "bold")
        print_table(console, front.fields_of(answer), answer["front"], may_drop=False)
        for point in answer["front"]:
            if point["objection"]:
                how = f"To take it, add {point['takes']}" if point["takes"].startswith("--") else point["takes"]
                say(console, f"{point['setting']} is not chosen, since {point['objection']}. {how}")
        say(
            console,
            "All but the answer are from one quick probe. `bench-runner export SIGNATURE` proves another point.",
        )
    say(console)
    if row := tuning.winner:
        choice = Choice(row, False, [row])
        words = filter(None, [f"{search.key}={row[search.key]}", typed(choice.variant), choice.setting.label()])
        say(console, f"Best throughput: {' '.join(words)}", "bold")
        for line in _evidence(row):
            say(console, f"  {line}")
        if not search.out:
            print_how_to_apply(console, choice, store)
    for text in filter(None, [tuning.note, *answer["hints"]]):
        say(console, text)


def _print_candidates(console: Console, tuning: Tuning, search: Search) -> None:
    key, step, tried = search.key, search.step, [one for one in tuning.candidates if not one.skipped]

    def line(candidate: Candidate) -> dict[str, str]:
        cells = {"setting": candidate.name, "probes": str(len(candidate.probes))}
        if candidate.largest:
            cells[f"largest {key}"] = str(candidate.largest * step) + " (--max-size)" * (
                candidate.largest == search.most
            )
        if candidate.best:
            shown, at_best = candidate.probes[candidate.largest or candidate.best], candidate.row
            cells |= {"memory": units.size(device_memory(shown)), "p99": units.seconds(shown["time_p99_s"])}
            if search.limits.memory_bytes and not ran_on(shown).is_accelerator:
                cells["process"] = units.size(memory_needed(shown))
            cells |= {"quickest at": str(candidate.best * step), "speed-up": f"{candidate.gain:.2f}x"}
            if search.benchmark == "track":
                cells |= {"p99": "", "x real time": units.rate(at_best["realtime_factor"])}
            else:
                cells["items/s"] = units.rate(at_best["throughput"])
        return cells

    def field(name: str) -> Field:
        return Field(name, lambda cells: cells.get(name, ""), is_number=name != "setting")

    headings = (
        "setting",
        "probes",
        f"largest {key}",
        "memory",
        "process",
        "p99",
        "quickest at",
        "items/s",
        "x real time",
        "speed-up",
    )
    print_table(console, [field(name) for name in headings], [line(candidate) for candidate in tried])
    for candidate in tried:
        for text in _explain(candidate, key, step):
            say(console, text)


def _evidence(row: Row) -> Iterator[str]:
    figures = f"{units.rate(row['throughput'])} items/s, p99 {units.seconds(row['time_p99_s'])}"
    if row["benchmark"] == "track":
        figures = f"{units.rate(row['realtime_factor'])} times real time on {row['track_s']:.3g} s"
    run = "a fresh run" if row["config"]["verify"].get("stage") else "its probe"
    process = "" if ran_on(row).is_accelerator else f", and {units.size(memory_needed(row))} with its process"
    yield f"In {run}: {figures}, {units.size(device_memory(row))} of memory{process}."
    if row["verdict"]:
        yield f"Paired with {baseline_text([row])}: {speedup_text(row)}, {row['verdict']}."
    if row["verified_on"]:
        loss = ", ".join(filter(None, [f"relative error {row['relative_error']:.1e}", quality_text(row)]))
        yield f"Its check on {row['verified_on']}: {row['verification']}. On input that the search did not use: {loss}."
    yield from (f"Warning: {line}" for line in (row["warnings"] or "").splitlines())
    if ran_on(row).is_accelerator and row["context_memory_bytes"] is None:
        yield f"NVML does not give the CUDA context's size, so {units.size(ASSUMED_CONTEXT_BYTES)} was counted."


def _explain(candidate: Candidate, key: str, step: int) -> Iterator[str]:
    """Why it was dropped, and the failures that bound its sizes."""
    if candidate.dropped and not candidate.dropped.startswith(CLEARLY_SLOWER):  # which the table shows
        yield f"{candidate.name} was dropped: {candidate.dropped}"
    failed = {size: row for size, row in candidate.probes.items() if has_failed(row)}
    if candidate.smallest is None and len(failed) > 2 and failed[max(failed)]["status"] != Status.UNSUPPORTED:
        yield f"  It failed at each {key} tried, up to {max(failed) * step}. If it needs more, give that {key}."
    for bound, beyond, words in ((candidate.smallest, -1, "starts"), (candidate.largest, 1, "ends")):
        if bound and (row := failed.get(bound + beyond)):
            cause = f"{(bound + beyond) * step} gave {row['status']}: {row['error']}"
            yield f"{candidate.name} {words} at {key}={bound * step}, since {cause}"
