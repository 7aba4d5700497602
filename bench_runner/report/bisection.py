"""A bisection's result, in words."""

import math

from rich.console import Console

from bench_runner.comparing.bisection import Bisection
from bench_runner.comparing.comparison import Comparison
from bench_runner.report.comparisons import culprit_lines, ratio_text
from bench_runner.report.console import say

_MOST_OF_IT = 0.7


def _change(comparison: Comparison, by: str | None) -> str:
    line = comparison.as_line(None)
    if line["status_b"] != "ok":
        return f"ends as {line['status_b']}"
    time = line["ratio"] and by != "memory" and f"takes {ratio_text(line)} times as long"
    memory = line["memory_ratio"] and by != "time" and f"needs {line['memory_ratio']:.3f} times the memory"
    return " and ".join(text for text in (time, memory) if text) or "has no figure"


def print_bisection(console: Console, result: Bisection) -> None:
    whole, last = result.whole, result.last
    assert whole.b
    say(console, f"{whole.a['signature']} {whole.a['benchmark']}", "bold")
    say(console, f"{whole.b['origin']} {_change(whole, result.by)} against {whole.a['origin']}.")
    for commit, why in result.skipped.items():
        say(console, f"Skipped {commit[:7]}: {why}", "yellow")
    if last is None or last.b is None:
        more = "That shows no regression, and rules none out. Raise timing.budget_s."
        say(console, more if result.outcome == "undecided" else "There is no regression to look for.")
        return
    headings = {
        "found": "The first bad commit:",
        "one_of_several": "The first bad commit is one of these, of which only the latest runs:",
        "unconfirmed": "The search led here, but could not confirm it. The regression may be spread over many commits:",
    }
    say(console, headings[result.outcome])
    for commit, subject in result.suspects.items():
        say(console, f"  {commit} {subject}", "bold")
    parent = "its parent " * (len(result.suspects) == 1)
    say(console, f"Against {parent}{last.a['origin']}, {last.b['origin']} {_change(last, result.by)}.")
    part, size = (
        (last.ratio.high, whole.ratio.estimate)
        if last.ratio and whole.ratio
        else (last.memory_ratio, whole.memory_ratio)
    )
    if part and size and result.commit and math.log(part) < _MOST_OF_IT * math.log(size):
        say(console, "That is only a part of the regression. Bisect the commits before it and after it for the rest.")
    for line in culprit_lines(last.as_line(None)):
        say(console, line)
    for note in dict.fromkeys([*last.notes, *result.notes]):
        say(console, note, "yellow")
