"""Prints what `tune` found."""

import shlex
from collections.abc import Iterator

from rich.console import Console

from bench_runner.config.setting import Setting
from bench_runner.config.variants import as_typed
from bench_runner.core import units
from bench_runner.core.row import Row, value_of
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import ASSUMED_CONTEXT_BYTES
from bench_runner.memory.need import device_memory, memory_needed
from bench_runner.report import front
from bench_runner.report.by_size import print_by_size
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import curve_evidence, quality_text, speedup_text
from bench_runner.report.generation import batch_lines, rates_text
from bench_runner.report.recommendation import print_how_to_apply
from bench_runner.report.terminal import baseline_text
from bench_runner.report.text import reproduce_command
from bench_runner.status import Status
from bench_runner.store.settings import baseline_in, ran_on, setting_of
from bench_runner.store.store import Store
from bench_runner.tuning.advice import Choice
from bench_runner.tuning.candidates import Candidate, DropCause, Skip
from bench_runner.tuning.limits import has_failed, p99_latency_s
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.result import TuneResult
from bench_runner.tuning.stage import Stage, stage_of
from bench_runner.verify.texts import describe_true_error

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
    for text in filter(None, [*batch_lines(result.batches), result.note, *result.hints]):
        say(console, text)


def _print_tried(console: Console, result: TuneResult, plan: SearchPlan) -> None:
    def field(heading: str) -> Field[Cells]:
        return Field(heading, lambda cells: cells.get(heading, ""), is_number=heading != "setting")

    headings = ["setting", "probes", f"largest {plan.key}", "memory", "process", "p99"]
    headings += ["quickest at", "items/s", "x real time", "speed-up"]
    tried = [candidate for candidate in result.candidates if not candidate.skipped]
    # Rates are from different minutes, so their ratio would contradict a speed-up from pairs.
    if any(row["speedup"] for candidate in tried for row in candidate.probes.values()):
        headings = [heading for heading in headings if heading not in ("items/s", "x real time")]
        if not plan.limits.latency_s:
            headings.remove("p99")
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
        speedups = [row["speedup"] for row in candidate.probes.values() if row["speedup"]]
        if speedups:
            cells["speed-up"] = f"{speedups[-1]:.2f}x"
        return cells
    at_largest = candidate.probes[candidate.largest or candidate.best]
    cells["memory"] = units.size(device_memory(at_largest))
    if plan.limits.memory_bytes and not ran_on(at_largest).is_accelerator:
        cells["process"] = units.size(memory_needed(at_largest))
    if not plan.is_replay:
        cells["quickest at"] = str(candidate.best * plan.step)
    cells["speed-up"] = f"{candidate.gain:.2f}x"
    if plan.benchmark == "track":
        cells["x real time"] = units.rate(candidate.row["realtime_factor"] or 0)
    else:
        cells["p99"] = units.seconds(p99_latency_s(at_largest))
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
    if plan.is_replay:
        words = [as_typed(choice.variant), typed_setting(choice.setting)]
        say(console, f"Fastest on your calls: {' '.join(filter(None, words))}", "bold")
    else:
        words = [f"{plan.key}={value_of(row, plan.key)}", as_typed(choice.variant), choice.setting.label()]
        say(console, f"Best throughput: {' '.join(filter(None, words))}", "bold")
    for line in _evidence(row):
        say(console, f"  {line}")
    if not plan.out:
        print_how_to_apply(console, choice, store)
    elif plan.is_replay:
        say(console, f"  {reproduce_command(row['signature'], store)}", "cyan")
    if row["by_size"] and not row["decoding"]:
        say(console)
        print_by_size(console, [], [row])


def typed_setting(setting: Setting) -> str:
    """Returns the overrides of a setting that may have routes, quoted for a shell."""
    optimize = setting.optimize
    plain_mode = optimize.model_copy(update={"routes": None, "by_length": None})
    words = [setting.model_copy(update={"optimize": plain_mode}).label()]
    if optimize.by_length:
        words.append("optimize.by_length=true")
    if optimize.routes:
        routes = ",".join(f"{{from_size:{route.from_size},mode:{route.mode}}}" for route in optimize.routes)
        words.append(shlex.quote(f"optimize.routes=[{routes}]"))
    return " ".join(words)


def _speed_text(row: Row, times_s: list[float], batch_size: int) -> str:
    """Returns the speed of a step that takes the first time, against one that takes the second if there is one."""
    if row["calls"]:
        return f"{' against '.join(map(units.seconds, times_s))} for {units.counted(row['calls'], 'call')}"
    work: float = batch_size
    unit = "items/s"
    if row["track_s"]:
        work = row["track_s"]
        unit = f"times real time on {work:.3g} s"
    return f"{' against '.join(units.rate(work / time_s) for time_s in times_s)} {unit}"


def _paired_text(row: Row) -> str:
    """Returns the speed-up, with both sides' speeds in the same pairs where they are in one unit."""
    text = f"Paired with {baseline_text([row])}: {speedup_text(row)}, {row['verdict']}."
    baseline = baseline_in(row)
    baseline_s = row["baseline_time_s"]
    if not (baseline_s and row["speedup"]) or str(baseline.chunk_size or row["chunk_size"]) != str(row["chunk_size"]):
        return text
    batch_size = baseline.batch_size or row["batch_size"]
    return f"{text} That is {_speed_text(row, [baseline_s / row['speedup'], baseline_s], batch_size)}."


def _evidence(row: Row) -> Iterator[str]:
    """Yields what the answer's run measured: its speed and memory, its pairs and its check."""
    run = "a fresh run" if stage_of(row) is Stage.CONFIRM else "its probe"
    figures = []
    if not row["verdict"]:
        figures.append(_speed_text(row, [row["time_s"]], row["batch_size"]))
    if row["calls"]:
        figures.append(f"a call's p99 {units.seconds(p99_latency_s(row))}")
    elif row["benchmark"] != "track":
        figures.append(f"p99 {units.seconds(p99_latency_s(row))}")
    figures.append(f"{units.size(device_memory(row))} of memory")
    if not ran_on(row).is_accelerator:
        figures.append(f"and {units.size(memory_needed(row))} with its process")
    yield f"In {run}: {', '.join(figures)}."
    if row["verdict"]:
        yield _paired_text(row)
    if row["decoding"]:
        yield rates_text(row)
    optimize = setting_of(row).optimize
    modes = dict.fromkeys([optimize.mode, *(route.mode for route in optimize.routes or ())])
    modes.pop("eager", None)
    if len(modes) > 1:
        yield f"Its routes need {' and '.join(modes)} installed, and each holds the weights."
    if row["verified_on"]:
        loss = ", ".join(
            filter(None, [f"relative error {row['relative_error']:.1e}", quality_text(row), describe_true_error(row)])
        )
        yield f"Its check on {row['verified_on']}: {row['verification']}. On input that the search did not use: {loss}."
    if row.get("verified_steps"):
        yield curve_evidence(row)
    elif row["verified_on"] and row["benchmark"] == "train" and not row["config"]["verify"].get("steps"):
        yield "The budget had no time for its loss curve. To check that, run it with verify.steps=200."
    for warning in (row["warnings"] or "").splitlines():
        yield f"Warning: {warning}"
    if ran_on(row).is_accelerator and row["context_memory_bytes"] is None:
        yield f"NVML does not give the CUDA context's size, so {units.size(ASSUMED_CONTEXT_BYTES)} was counted."
