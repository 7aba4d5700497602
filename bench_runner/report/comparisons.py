"""Comparisons, as a table or as JSON."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from bench_runner import units
from bench_runner.analysis.comparison import Comparison
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import figure, interval_text
from bench_runner.report.text import setting_text


def as_json(comparison: Comparison, threshold: float | None) -> dict[str, Any]:
    a, b, ratio = comparison.a, comparison.b or {}, comparison.ratio
    return {
        "benchmark": a["benchmark"],
        "ratio": ratio and ratio.estimate,
        "ratio_low": ratio and ratio.low,
        "ratio_high": ratio and ratio.high,
        "verdict": comparison.verdict,
        "paired": comparison.paired,
        "memory_ratio": comparison.memory_ratio,
        **{
            f"{name}_{side}": row.get(name)
            for name in ("signature", "model", "device_name", "status", "time_s", "peak_memory_bytes")
            for side, row in (("a", a), ("b", b))
        },
        "differences": comparison.differences(),
        "notes": comparison.notes,
        "regressions": None if threshold is None else comparison.regressions(threshold),
    }


def _time(side: str) -> Field:
    def text(line: dict[str, Any]) -> str:
        status = line[f"status_{side}"] or "missing"
        return units.seconds(line[f"time_s_{side}"]) if status == "ok" and line[f"time_s_{side}"] else status

    return Field(side.upper(), text)


_FIELDS = (
    Field("signature", lambda line: line["signature_a"], False),
    Field("model", lambda line: line["model_a"] or "", False),
    Field("benchmark", lambda line: line["benchmark"], False),
    _time("a"),
    _time("b"),
    figure("B/A", "ratio", "{:.3f}".format),
    Field(
        "interval", lambda line: interval_text(line["ratio_low"], line["ratio_high"], 3) if line["ratio_high"] else ""
    ),
    Field("B is", lambda line: line["verdict"] if line["ratio"] else "", False),
    figure("memory B/A", "memory_ratio", "{:.3f}".format),
)


def print_comparisons(console: Console, comparisons: Sequence[Comparison]) -> None:
    print_table(console, _FIELDS, [as_json(comparison, None) for comparison in comparisons])
    changes = {
        f"{key}: {setting_text(old)} -> {setting_text(new)}": None
        for comparison in comparisons
        for key, (old, new) in comparison.differences().items()
    }
    say(console, "What differs:" if changes else "The config, environment and source are the same.")
    for change in changes:
        say(console, f"  {change}")
    for note in dict.fromkeys(note for comparison in comparisons for note in comparison.notes):
        say(console, note, "yellow")


def print_gate(console: Console, comparisons: Sequence[Comparison], threshold: float) -> bool:
    """Returns whether the gate is passed."""
    failed = undecided = 0
    for comparison in comparisons:
        name = f"{comparison.a['signature']} {comparison.a['benchmark']}"
        if regressions := comparison.regressions(threshold):
            failed += 1
            say(console, f"regression: {name} {' and '.join(regressions)}.", "red")
        elif comparison.is_undecided(threshold):
            undecided += 1
            say(console, f"inconclusive: {name} may be more than {threshold * 100:g}% slower.", "yellow")
    outcome = f"{units.counted(failed, 'regression')} above {threshold * 100:g}%, {undecided} inconclusive"
    say(console, f"The gate {'failed' if failed else 'passed'}: {outcome}.")
    return not failed
