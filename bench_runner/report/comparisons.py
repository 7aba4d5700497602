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


def _time(side: str) -> Field:
    def text(line: Figures) -> str:
        status = line[f"status_{side}"] or "missing"
        return units.seconds(line[f"time_s_{side}"]) if status == "ok" and line[f"time_s_{side}"] else status

    return Field(side.upper(), text)


def _interval(line: Figures) -> str:
    return interval_text(line["ratio_low"], line["ratio_high"], 3) if line["ratio_high"] else ""


def ratio_text(line: Figures) -> str:
    return f"{line['ratio']:.3f}" + (f" ({_interval(line)})" if line["ratio_high"] else "")


FIELDS = (
    Field("signature", lambda line: line["signature_a"], False),
    Field("model", lambda line: line["model_a"] or "", False),
    Field("benchmark", lambda line: line["benchmark"], False),
    _time("a"),
    _time("b"),
    figure("B/A", "ratio", "{:.3f}".format),
    Field("interval", _interval),
    Field("B is", lambda line: line["verdict"] if line["ratio"] else "", False),
    figure("memory B/A", "memory_ratio", "{:.3f}".format),
)


def code_lines(lines: Sequence[Figures], quote: Quote = str) -> list[str]:
    """What each side really imported."""
    found: dict[str, None] = {}
    for line, side in ((line, side) for line in lines for side in "ab" if line[f"imported_{side}"]):
        files = [quote(short_path(file)) for file in sorted(set(line[f"imported_{side}"].values()), key=_own_first)]
        more = f" and {len(files) - _MOST_FILES} more" if len(files) > _MOST_FILES else ""
        commit, ref, folder = (line[f"{name}_{side}"] for name in ("git_commit", "ref", "code"))
        if ref is not None:
            source = f" at {commit[:7]}" + f" ({quote(ref)})" * (not commit.startswith(ref))
        else:
            source = f" from {quote(folder)}" if folder else ""
            source += f" at {commit[:7]}{' with edits' * bool(line[f'git_dirty_{side}'])}" if commit else ""
        found[f"{side.upper()} imported {', '.join(files[:_MOST_FILES])}{more}{source}."] = None
    return list(found)


def _own_first(file: str) -> tuple[bool, bool, str]:
    return file.startswith("/"), file.endswith("__init__.py"), file


def changes_of(comparisons: Sequence[Comparison]) -> list[str]:
    changes = (item for comparison in comparisons for item in comparison.differences().items())
    return list(dict.fromkeys(f"{key}: {setting_text(old)} -> {setting_text(new)}" for key, (old, new) in changes))


def notes_of(comparisons: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes))


def culprit_lines(line: Figures, quote: Quote = str) -> Iterator[str]:
    name = f"{line['signature_a']} {line['benchmark']}"
    if line["culprits"] is not None:
        yield (
            f"What a profiled step of {name} has gained:"
            if line["culprits"]
            else f"No one module or operator accounts for {name}."
        )
    for one in line["culprits"] or ():
        amount = units.seconds(one["added_s"]) if one["added_s"] else units.size(one["added_bytes"])
        amount += " allocated" * (not one["added_s"] and one["kind"] != "part")
        calls = (
            f", whose calls went from {one['calls_a']:g} to {one['calls_b']:g}"
            if one["calls_a"] != one["calls_b"]
            else ""
        )
        yield f"  {amount} in {_KINDS[one['kind']].format(quote(one['name']))}{calls}"


def print_comparisons(console: Console, comparisons: Sequence[Comparison]) -> None:
    print_table(console, FIELDS, lines := [comparison.as_line(None) for comparison in comparisons])
    for text in code_lines(lines):
        say(console, text)
    changes = changes_of(comparisons)
    say(console, "What differs:" if changes else "The config, environment and source are the same.")
    for text in (*(f"  {change}" for change in changes), *(text for line in lines for text in culprit_lines(line))):
        say(console, text)
    for note in notes_of(comparisons):
        say(console, note, "yellow")


def gate_lines(comparisons: Sequence[Comparison], gate: Gate) -> Iterator[tuple[str, str]]:
    """Each with its colour."""
    for comparison in comparisons:
        name, ratio = f"{comparison.a['signature']} {comparison.a['benchmark']}", comparison.ratio
        most = ratio.most_slowdown if ratio else None
        found = "no slowdown" if most is None or most > 1 else f"a slowdown above {max(most, 0):.1%}"
        if gate.limit is not None and (regressions := comparison.regressions(gate.limit)):
            yield f"regression: {name} {' and '.join(regressions)}.", "red"
        elif not comparison.is_undecided(gate.limit):
            yield from [(f"passed: {name}. It rules out {found}.", "")] * (most is not None)
        elif ratio is None:
            yield f"inconclusive: {name} has no usable time on both sides.", "yellow"
        else:
            doubt = "has no verdict" if gate.limit is None else f"may be more than {gate.limit * 100:g}% slower"
            fix = (
                "Give two processes or more."
                if most is None
                else "Raise timing.budget_s."
                if comparison.id
                else "Add --live."
            )
            yield (
                f"inconclusive: {name} {doubt}. It could rule out {'only ' * found.startswith('a')}{found}. {fix}",
                "yellow",
            )


def gate_summary(comparisons: Sequence[Comparison], gate: Gate) -> str:
    counts = f"{sum(one.is_undecided(gate.limit) for one in comparisons)} inconclusive"
    if gate.limit is not None:
        failed = sum(bool(one.regressions(gate.limit)) for one in comparisons)
        counts = f"{units.counted(failed, 'regression')} above {gate.limit * 100:g}%, {counts}"
    outcome = gate.outcome(comparisons)
    if outcome == "passed" and any(one.is_undecided(gate.limit) for one in comparisons):
        outcome = "found no regression, and did not require a verdict"
    return f"The gate {'could not decide' if outcome == 'undecided' else outcome}: {counts}."


def print_gate(console: Console, comparisons: Sequence[Comparison], gate: Gate) -> None:
    for text, colour in gate_lines(comparisons, gate):
        say(console, text, colour)
    say(console, gate_summary(comparisons, gate))
