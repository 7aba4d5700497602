"""A bisection's result, in words."""

import math

from rich.console import Console

from bench_runner.comparing.bisect import Bisection
from bench_runner.comparing.comparison import Comparison
from bench_runner.report.comparisons import culprit_lines, ratio_text
from bench_runner.report.console import say

_MOST_OF_A_REGRESSION = 0.7  # as a share of its ratio's logarithm
_HEADINGS = {
    "found": "The first bad commit:",
    "one_of_several": "The first bad commit is one of these, of which only the latest runs:",
    "unconfirmed": "The search led here, but could not confirm it. The regression may be spread over many commits:",
}


def print_bisection(console: Console, result: Bisection) -> None:
    whole = result.whole
    last = result.last
    say(console, f"{whole.a['signature']} {whole.a['benchmark']}", "bold")
    say(console, f"{whole.code_b.origin} {_change(whole, result.by)} against {whole.code_a.origin}.")
    for commit, why in result.skipped.items():
        say(console, f"Skipped {commit[:7]}: {why}", "yellow")
    if result.outcome == "undecided":
        say(console, "That shows no regression, and rules none out. Raise timing.budget_s.")
        return
    if last is None:
        say(console, "There is no regression to look for.")
        return
    say(console, _HEADINGS[result.outcome])
    for commit, subject in result.suspects.items():
        say(console, f"  {commit} {subject}", "bold")
    against = "Against its parent" if len(result.suspects) == 1 else "Against"
    say(console, f"{against} {last.code_a.origin}, {last.code_b.origin} {_change(last, result.by)}.")
    if result.commit and _is_only_a_part(last, whole):
        say(console, "That is only a part of the regression. Bisect the commits before it and after it for the rest.")
    for line in culprit_lines(last.as_line(None)):
        say(console, line)
    for note in dict.fromkeys([*last.notes, *result.notes]):
        say(console, note, "yellow")


def _change(comparison: Comparison, by: str | None) -> str:
    """What B does against A, as the rest of a sentence that starts with B's commit."""
    line = comparison.as_line(None)
    if line["status_b"] != "ok":
        return f"ends as {line['status_b']}"
    changes = []
    if line["ratio"] and by != "memory":
        changes.append(f"takes {ratio_text(line)} times as long")
    if line["memory_ratio"] and by != "time":
        changes.append(f"needs {line['memory_ratio']:.3f} times the memory")
    return " and ".join(changes) or "has no figure"


def _is_only_a_part(last: Comparison, whole: Comparison) -> bool:
    """Whether the commit that was found leaves much of the whole regression unexplained."""
    if last.ratio and whole.ratio:
        part = last.ratio.high
        total: float | None = whole.ratio.estimate
    else:
        part = last.memory_ratio
        total = whole.memory_ratio
    return bool(part and total and math.log(part) < _MOST_OF_A_REGRESSION * math.log(total))
