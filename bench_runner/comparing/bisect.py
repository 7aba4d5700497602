"""Finds the commit that made an experiment slower or need more memory, by measuring commits against a good one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bench_runner.comparing.commits import Repository
from bench_runner.comparing.compare import LiveComparison
from bench_runner.comparing.comparison import Comparison
from bench_runner.comparing.live import LiveSession, live_session
from bench_runner.comparing.origin import Origin
from bench_runner.comparing.sides import CompareOptions, LiveRow, Side
from bench_runner.config.compose.composer import Composer
from bench_runner.core.errors import BenchError, UsageError, nearest
from bench_runner.core.tree import Tree
from bench_runner.run.command_job import JobRequest
from bench_runner.run.listener import Listener
from bench_runner.run.sweep import Outcome
from bench_runner.status import Status
from bench_runner.store.store import Store
from bench_runner.timing.sequential import StoppingRule
from bench_runner.timing.verdict import confidence_for

FIGURES = ("time", "memory")
Conclusion = Literal["found", "one_of_several", "unconfirmed", "no_regression", "undecided"]
_COLUMNS_OF_LAST = ("ratio", "ratio_low", "ratio_high", "verdict", "memory_ratio", "culprits")


@dataclass(frozen=True)
class Bisection:
    """The result of a bisection."""

    outcome: Conclusion
    by: str | None  # time or memory
    whole: Comparison  # of the bad commit against the good one
    last: Comparison | None = None  # of the first bad commit against the last before it that runs
    suspects: dict[str, str] = field(default_factory=dict)  # each commit's subject
    skipped: dict[str, str] = field(default_factory=dict)  # why each commit does not run
    notes: list[str] = field(default_factory=list)

    @property
    def commit(self) -> str | None:
        """The first bad commit, if it was found."""
        if self.outcome == "found":
            return next(iter(self.suspects))
        return None

    @property
    def is_answer(self) -> bool:
        return self.outcome in ("found", "no_regression")

    def as_json(self) -> dict[str, Any]:
        whole = self.whole.as_line(None)
        last = (self.last or self.whole).as_line(None)
        return {
            "commit": self.commit,
            "outcome": self.outcome,
            "by": self.by,
            "signature": whole["signature_a"],
            "benchmark": whole["benchmark"],
            "against": last["git_commit_a"],
            **{name: last[name] for name in _COLUMNS_OF_LAST},
            "suspects": self.suspects,
            "skipped": self.skipped,
            "whole": whole,
            "notes": [*last["notes"], *self.notes],
        }


@dataclass(frozen=True)
class _Regression:
    """One figure of one benchmark in which the bad commit is confirmed to be worse than the good one."""

    good: LiveRow
    bad: LiveRow
    comparison: Comparison
    figure: str
    ratio: float


def plan_bisect(
    store: Store, words: Sequence[str], benchmark: str | None, options: CompareOptions, composer: Composer
) -> LiveComparison:
    """Plans the comparison of the good commit, as A, with the bad one. `words` are a signature and those two."""
    if len(words) != 3:
        raise UsageError("Name a signature, a good commit and a bad one: bench-runner bisect SIGNATURE v1.2 HEAD")
    name, good_ref, bad_ref = words
    plan = LiveComparison.plan(store, [Side(name, ref=good_ref), Side(name, ref=bad_ref)], options, composer)
    count = len({row["signature"] for row in plan.rows})
    if count != 1:
        raise UsageError(f"{name} is a sweep of {count} experiments. Name one by its signature.")
    pairs = [(good, bad) for good, bad in plan.pairs if benchmark in (None, good.row["benchmark"])]
    if not pairs:
        benchmarks = [good.row["benchmark"] for good, _ in plan.pairs]
        raise UsageError(f"{name} has no benchmark {benchmark}. {nearest(str(benchmark), benchmarks)}")
    good, bad = pairs[0]
    Repository(_origin_of(good).checkout).check_ancestor(_commit_of(good), _commit_of(bad))
    return replace(plan, pairs=pairs)


def submit_bisect(
    store: Store, plan: LiveComparison, by: str | None, output_format: str, command_line: str, listener: Listener
) -> Outcome:
    """Sends a bisection to a job, whose result is `Bisection.as_json`."""

    def request_for(plan_json: Tree) -> JobRequest:
        return JobRequest("bisect", {"plan": plan_json, "by": by, "format": output_format})

    return plan.submit(store, command_line, listener, request_for)


def bisect(store: Store, plan: LiveComparison, by: str | None, listener: Listener) -> Bisection:
    """Follows the largest regression of any benchmark to its commit. `by` limits that to time or to memory."""
    figures = [by] if by else FIGURES
    rule = None if by == "memory" else StoppingRule(confidence_for(len(plan.pairs)))
    with live_session(store, plan.rows, plan.pythons, listener, plan.granted) as session:
        comparisons = []
        regressions = []
        for good, bad in plan.pairs:
            comparison = session.compare(good, bad, rule, explains=False)
            comparisons.append(comparison)
            for figure in figures:
                ratio = _confirmed_ratio(comparison, figure)
                if ratio:
                    regressions.append(_Regression(good, bad, comparison, figure, ratio))
        if not regressions:
            return _without_regression(comparisons, by)
        largest = max(regressions, key=lambda regression: regression.ratio)
        notes = [
            f"To follow another regression: --benchmark {other.good.row['benchmark']} --by {other.figure}"
            for other in regressions
            if other is not largest
        ]
        return replace(_CommitSearch(session, largest).run(), notes=notes)


def _origin_of(live_row: LiveRow) -> Origin:
    assert live_row.origin
    return live_row.origin


def _commit_of(live_row: LiveRow) -> str:
    assert live_row.origin and live_row.origin.commit
    return live_row.origin.commit


def _confirmed_ratio(comparison: Comparison, figure: str) -> float | None:
    """B's figure over A's, if B is confirmed to be worse."""
    if figure == "time":
        if comparison.ratio and comparison.is_slower(0):
            return comparison.ratio.estimate
        return None
    if comparison.b and (comparison.a["status"], comparison.b["status"]) == (Status.OK, Status.OOM):
        return math.inf
    if comparison.needs_more_memory():
        return comparison.memory_ratio
    return None


def _without_regression(comparisons: Sequence[Comparison], by: str | None) -> Bisection:
    """The result when the bad commit is not confirmed to be worse. Raises BenchError if either end does not run."""
    for comparison in comparisons:
        for name, row, code in (("GOOD", comparison.a, comparison.code_a), ("BAD", comparison.b, comparison.code_b)):
            if row and row["status"] != Status.OK:
                raise BenchError(f"{name}, {code.origin}, does not run: {row['status']}: {row['error']}")
    for comparison in comparisons:
        if by != "memory" and comparison.verdict == "inconclusive":
            return Bisection("undecided", by, comparison)
    return Bisection("no_regression", by, comparisons[0])


class _CommitSearch:
    """Halves the commits between the good and the bad one, until no more can be ruled out."""

    def __init__(self, session: LiveSession, regression: _Regression) -> None:
        self._session = session
        self._regression = regression
        self._figure = regression.figure
        self._first_good = _commit_of(regression.good)
        self._repository = Repository(_origin_of(regression.good).checkout)
        self._skipped: dict[str, str] = {}  # why each commit does not run

    def run(self) -> Bisection:
        bad, suspects = self._narrow()
        before = bad
        while before in suspects:
            before = next(iter(self._repository.parents(before)), self._first_good)
        self._session.listener.note(f"Confirming {bad[:7]} against {before[:7]}.")
        last = self._measure(before, bad, StoppingRule(), explains=True)
        outcome: Conclusion
        if not _confirmed_ratio(last, self._figure):
            outcome = "unconfirmed"
        elif len(suspects) == 1:
            outcome = "found"
        else:
            outcome = "one_of_several"
        return Bisection(
            outcome=outcome,
            by=self._figure,
            whole=self._regression.comparison,
            last=last,
            suspects={commit: self._repository.subject(commit) for commit in suspects},
            skipped=self._skipped,
        )

    def _narrow(self) -> tuple[str, list[str]]:
        """Returns the earliest commit known to be bad, and the suspects: it, and those before it that do not run."""
        good = [self._first_good]
        bad = _commit_of(self._regression.bad)
        while True:
            suspects = self._repository.suspects(bad, good)
            untried = [commit for commit in suspects if commit != bad and commit not in self._skipped]
            if not untried:
                return bad, suspects
            commit = untried[0]
            is_bad = self._is_bad(commit, label=f"{len(suspects)} commits left, {commit[:7]}")
            if is_bad:
                bad = commit
            elif is_bad is not None:
                good.append(commit)

    def _is_bad(self, commit: str, label: str) -> bool | None:
        """Whether the commit has more than half of the regression. None if it does not run."""
        middle = math.sqrt(self._regression.ratio)
        step = self._measure(self._first_good, commit, StoppingRule(divides=middle))
        assert step.b
        if self._figure == "time":
            ratio = step.ratio.estimate if step.ratio else None
        elif step.b["status"] == Status.OOM:
            ratio = math.inf
        else:
            ratio = step.memory_ratio
        if ratio is None:
            self._skipped[commit] = step.b["error"] or step.a["error"] or "Its memory cannot be measured."
            self._session.listener.note(f"{label} is skipped: {self._skipped[commit]}")
            return None
        is_bad = bool(ratio >= middle)
        self._session.listener.note(f"{label} is {'bad' if is_bad else 'good'}: {ratio:.3f} times the {self._figure}")
        return is_bad

    def _measure(self, commit_a: str, commit_b: str, rule: StoppingRule, explains: bool = False) -> Comparison:
        is_timed = self._figure == "time"
        return self._session.compare(self._at(commit_a), self._at(commit_b), rule if is_timed else None, explains)

    def _at(self, commit: str) -> LiveRow:
        good = self._regression.good
        return LiveRow(good.row, replace(_origin_of(good), commit=commit, ref=None))
