"""Comparisons, as a table and in words."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import Console

from bench_runner.comparing.comparison import Comparison, Gate
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import figure, interval_text
from bench_runner.report.text import setting_text, short_path

Quote = Callable[[str], str]  # marks a name of the user's
_MOST_FILES = 4
_KINDS = {"module": "the module {}", "operator": "the operator {}", "part": "{} at the peak"}


def _time(side: str) -> Field[Figures]:
    def text(line: Figures) -> str:
        status = line[f"status_{side}"] or "missing"
        if status == "ok" and line[f"time_s_{side}"]:
            return units.seconds(line[f"time_s_{side}"])
        return status

    return Field(side.upper(), text)


def _interval(line: Figures) -> str:
    if line["ratio_high"]:
        return interval_text(line["ratio_low"], line["ratio_high"], 3)
    return ""


def ratio_text(line: Figures) -> str:
    """The ratio of the times, with its interval if it has one."""
    text = f"{line['ratio']:.3f}"
    if line["ratio_high"]:
        text += f" ({_interval(line)})"
    return text


FIELDS: tuple[Field[Figures], ...] = (
    Field("signature", lambda line: line["signature_a"], is_number=False),
    Field("model", lambda line: line["model_a"] or "", is_number=False),
    Field("benchmark", lambda line: line["benchmark"], is_number=False),
    _time("a"),
    _time("b"),
    figure("B/A", "ratio", "{:.3f}".format),
    Field("interval", _interval),
    Field("B is", lambda line: line["verdict"] if line["ratio"] else "", is_number=False),
    figure("memory B/A", "memory_ratio", "{:.3f}".format),
)


def code_lines(lines: Sequence[Figures], quote: Quote = str) -> list[str]:
    """A sentence on what each side really imported."""
    sentences = [_code_line(line, side, quote) for line in lines for side in "ab" if line[f"imported_{side}"]]
    return list(dict.fromkeys(sentences))


def _code_line(line: Figures, side: str, quote: Quote) -> str:
    files = [quote(short_path(file)) for file in sorted(set(line[f"imported_{side}"].values()), key=_checkout_first)]
    text = f"{side.upper()} imported {', '.join(files[:_MOST_FILES])}"
    if len(files) > _MOST_FILES:
        text += f" and {len(files) - _MOST_FILES} more"
    commit, ref, folder = (line[f"{name}_{side}"] for name in ("git_commit", "ref", "code"))
    if ref is not None:
        text += f" at {commit[:7]}"
        if not commit.startswith(ref):
            text += f" ({quote(ref)})"
        return f"{text}."
    if folder:
        text += f" from {quote(folder)}"
    if commit:
        text += f" at {commit[:7]}"
        if line[f"git_dirty_{side}"]:
            text += " with edits"
    return f"{text}."


def _checkout_first(file: str) -> tuple[bool, bool, str]:
    """A sort key that puts the checkout's files, whose paths are relative, before others."""
    return file.startswith("/"), file.endswith("__init__.py"), file


def changes_of(comparisons: Sequence[Comparison]) -> list[str]:
    """Each difference between the sides, as `key: old -> new`."""
    changes = (item for comparison in comparisons for item in comparison.differences().items())
    return list(dict.fromkeys(f"{key}: {setting_text(old)} -> {setting_text(new)}" for key, (old, new) in changes))


def notes_of(comparisons: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes))


def culprit_lines(line: Figures, quote: Quote = str) -> Iterator[str]:
    """A heading, and an indented line for each culprit. Nothing if none was looked for."""
    if line["culprits"] is None:
        return
    name = f"{line['signature_a']} {line['benchmark']}"
    if not line["culprits"]:
        yield f"No one module or operator accounts for {name}."
        return
    yield f"What a profiled step of {name} has gained:"
    for culprit in line["culprits"]:
        if culprit["added_s"]:
            amount = units.seconds(culprit["added_s"])
        elif culprit["kind"] == "part":
            amount = units.size(culprit["added_bytes"])
        else:
            amount = f"{units.size(culprit['added_bytes'])} allocated"
        text = f"  {amount} in {_KINDS[culprit['kind']].format(quote(culprit['name']))}"
        if culprit["calls_a"] != culprit["calls_b"]:
            text += f", whose calls went from {culprit['calls_a']:g} to {culprit['calls_b']:g}"
        yield text


def print_comparisons(console: Console, comparisons: Sequence[Comparison]) -> None:
    lines = [comparison.as_line(None) for comparison in comparisons]
    print_table(console, FIELDS, lines)
    for text in code_lines(lines):
        say(console, text)
    changes = changes_of(comparisons)
    say(console, "What differs:" if changes else "The config, environment and source are the same.")
    for change in changes:
        say(console, f"  {change}")
    for line in lines:
        for text in culprit_lines(line):
            say(console, text)
    for note in notes_of(comparisons):
        say(console, note, "yellow")


def gate_lines(comparisons: Sequence[Comparison], gate: Gate) -> Iterator[tuple[str, str]]:
    """The gate's verdict on each comparison, with the colour to print it in."""
    for comparison in comparisons:
        name = f"{comparison.a['signature']} {comparison.a['benchmark']}"
        regressions = [] if gate.limit is None else comparison.regressions(gate.limit)
        most_slowdown = comparison.ratio.most_slowdown if comparison.ratio else None
        if regressions:
            yield f"regression: {name} {' and '.join(regressions)}.", "red"
        elif comparison.is_undecided(gate.limit):
            yield f"inconclusive: {name} {_why_undecided(comparison, gate)}", "yellow"
        elif most_slowdown is not None:
            yield f"passed: {name}. It rules out {_ruled_out(most_slowdown)}.", ""


def _ruled_out(most_slowdown: float | None, qualifier: str = "") -> str:
    if most_slowdown is None or most_slowdown > 1:
        return "no slowdown"
    return f"{qualifier}a slowdown above {max(most_slowdown, 0):.1%}"


def _why_undecided(comparison: Comparison, gate: Gate) -> str:
    """The doubt that is left, and how to remove it."""
    if comparison.ratio is None:
        return "has no usable time on both sides."
    most_slowdown = comparison.ratio.most_slowdown
    doubt = "has no verdict" if gate.limit is None else f"may be more than {gate.limit * 100:g}% slower"
    if most_slowdown is None:
        fix = "Give two processes or more."
    elif comparison.id:
        fix = "Raise timing.budget_s."
    else:
        fix = "Add --live."
    return f"{doubt}. It could rule out {_ruled_out(most_slowdown, qualifier='only ')}. {fix}"


def gate_summary(comparisons: Sequence[Comparison], gate: Gate) -> str:
    """The gate's outcome in one sentence."""
    undecided = sum(comparison.is_undecided(gate.limit) for comparison in comparisons)
    counts = f"{undecided} inconclusive"
    if gate.limit is not None:
        failed = sum(bool(comparison.regressions(gate.limit)) for comparison in comparisons)
        counts = f"{units.counted(failed, 'regression')} above {gate.limit * 100:g}%, {counts}"
    outcome = gate.outcome(comparisons)
    if outcome == "undecided":
        return f"The gate could not decide: {counts}."
    if outcome == "passed" and undecided:
        return f"The gate found no regression, and did not require a verdict: {counts}."
    return f"The gate {outcome}: {counts}."


def print_gate(console: Console, comparisons: Sequence[Comparison], gate: Gate) -> None:
    for text, colour in gate_lines(comparisons, gate):
        say(console, text, colour)
    say(console, gate_summary(comparisons, gate))
