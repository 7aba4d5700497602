"""Finds the commit that made an experiment slower or hungrier, by measuring commits against a good one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bench_runner.comparing.bisection import Bisection, Conclusion
from bench_runner.comparing.commits import Repository
from bench_runner.comparing.compare import LiveComparison
from bench_runner.comparing.comparison import Comparison
from bench_runner.comparing.live import LiveSession, open_arena
from bench_runner.comparing.sides import CompareOptions, Party
from bench_runner.config.compose.composer import Composer
from bench_runner.core.errors import BenchError, UsageError, nearest
from bench_runner.core.row import Row
from bench_runner.devices.spec import DeviceKind
from bench_runner.run.listener import Listener
from bench_runner.status import Status
from bench_runner.store.store import Store
from bench_runner.timing.sequential import StoppingRule
from bench_runner.timing.verdict import confidence_for

FIGURES = ("time", "memory")


def plan_bisect(
    store: Store, words: Sequence[str], benchmark: str | None, terms: CompareOptions, composer: Composer
) -> LiveComparison:
    """`words` are a signature, the good commit and the bad one."""
    if len(words) != 3:
        raise UsageError("Name a signature, a good commit and a bad one: bench-runner bisect SIGNATURE v1.2 HEAD")
    planned = LiveComparison.plan(store, [Party(words[0], ref=ref) for ref in words[1:]], terms, composer)
    if (count := len({row["signature"] for row in planned.rows})) != 1:
        raise UsageError(f"{words[0]} is a sweep of {count} experiments. Name one by its signature.")
    if not (pairs := [(a, b) for a, b in planned.pairs if b and benchmark in (None, a["benchmark"])]):
        names = [a["benchmark"] for a, _ in planned.pairs]
        raise UsageError(f"{words[0]} has no benchmark {benchmark}. {nearest(str(benchmark), names)}")
    good, bad = (row["origin"] for row in pairs[0])
    Repository(good.checkout).check_ancestor(good.commit, bad.commit)
    return replace(planned, pairs=list(pairs))


def bisect(
    store: Store, planned: LiveComparison, by: str | None, listener: Listener, granted: DeviceKind | None = None
) -> Bisection:
    """With no figure to go `by`, it follows the largest regression of any benchmark."""
    with open_arena(store, planned.rows, planned.pythons, listener, granted) as arena:
        question = None if by == "memory" else StoppingRule(confidence_for(len(planned.pairs)))
        ends = [arena.compare(a, b, question, explains=False) for a, b in planned.pairs if b]
        found = [(size, own, end) for end in ends for own in FIGURES if by in (None, own) and (size := _size(end, own))]
        if not found:
            return _without_regression(ends, by)
        size, figure, whole = max(found, key=lambda one: one[0])
        others = [
            f"To follow another regression: --benchmark {end.a['benchmark']} --by {own}"
            for _, own, end in found
            if end is not whole or own != figure
        ]
        (row,) = (a for a, _ in planned.pairs if a["benchmark"] == whole.a["benchmark"])
        return _Descent(arena, row, figure, whole, size, others).run()


def _size(comparison: Comparison, figure: str) -> float | None:
    """B over A, if B is confirmed to be worse."""
    if figure == "time":
        return comparison.ratio.estimate if comparison.ratio and comparison.is_slower(0) else None
    if comparison.b and (comparison.a["status"], comparison.b["status"]) == (Status.OK, Status.OOM):
        return math.inf
    return comparison.memory_ratio if comparison.is_hungrier() else None


def _without_regression(ends: Sequence[Comparison], by: str | None) -> Bisection:
    for end in ends:
        for name, row in (("GOOD", end.a), ("BAD", end.b)):
            if row and row["status"] != Status.OK:
                raise BenchError(f"{name}, {row['origin']}, does not run: {row['status']}: {row['error']}")
    unclear = [end for end in ends if by != "memory" and end.verdict == "inconclusive"]
    return Bisection("undecided" if unclear else "no_regression", by, (unclear or ends)[0])


@dataclass
class _Descent:
    arena: LiveSession
    row: Row  # at the good commit
    figure: str
    whole: Comparison
    size: float
    notes: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # why each does not run

    def run(self) -> Bisection:
        assert self.whole.b
        repository = Repository(self.row["origin"].checkout)
        good, bad = [self.row["origin"].commit], self.whole.b["git_commit"]
        while True:
            suspects = repository.suspects(bad, good)
            commit = next((one for one in suspects if one != bad and one not in self.skipped), None)
            if commit is None:
                break
            is_bad = self._is_bad(commit, good[0], f"{len(suspects)} commits left, {commit[:7]}")
            bad, good = (commit, good) if is_bad else (bad, good if is_bad is None else [*good, commit])
        before = bad
        while before in suspects:
            before = next(iter(repository.parents(before)), good[0])
        self.arena.listener.note(f"Confirming {bad[:7]} against {before[:7]}.")
        last = self._measure(before, bad, StoppingRule(), explains=True)
        outcome: Conclusion = (
            "unconfirmed" if not _size(last, self.figure) else "found" if len(suspects) == 1 else "one_of_several"
        )
        subjects = {one: repository.subject(one) for one in suspects}
        return Bisection(outcome, self.figure, self.whole, last, subjects, self.skipped, self.notes)

    def _is_bad(self, commit: str, good: str, name: str) -> bool | None:
        """Whether it has more than half of the regression. None if it does not run."""
        middle = math.sqrt(self.size)
        step = self._measure(good, commit, StoppingRule(divides=middle))
        assert step.b
        ratio = step.as_line(None)["ratio" if self.figure == "time" else "memory_ratio"]
        if self.figure == "memory" and step.b["status"] == Status.OOM:
            ratio = math.inf
        if ratio is None:
            self.skipped[commit] = step.b["error"] or step.a["error"] or "Its memory cannot be measured."
            self.arena.listener.note(f"{name} is skipped: {self.skipped[commit]}")
            return None
        self.arena.listener.note(
            f"{name} is {'bad' if ratio >= middle else 'good'}: {ratio:.3f} times the {self.figure}"
        )
        return bool(ratio >= middle)

    def _measure(self, a: str, b: str, question: StoppingRule, explains: bool = False) -> Comparison:
        rows = (self.row | {"origin": replace(self.row["origin"], commit=one, ref=None)} for one in (a, b))
        return self.arena.compare(next(rows), next(rows), question if self.figure == "time" else None, explains)
