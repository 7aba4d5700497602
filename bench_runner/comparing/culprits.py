"""Which modules and operators account for a regression."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from bench_runner.protocol import Costs, TimeSpent

_LEAST_SHARE = 0.2  # of the regression
_MOST = 3  # of each kind
_ALONE = 0.7  # of a group's growth, for one member to be named in its place
_NOTHING = TimeSpent(calls=0, time_s=0, allocated_bytes=0)
_Round = tuple[Costs, Costs]  # A's and B's


@dataclass(frozen=True)
class Culprit:
    """Its figures are for one step."""

    kind: str  # module, operator, or a part of the memory
    name: str  # with * for the numbers of repeated blocks
    added_s: float | None = None
    added_bytes: int | None = None
    calls_a: float | None = None
    calls_b: float | None = None


def slower_parts(rounds: Sequence[_Round], added_s: float) -> list[Culprit]:
    """`rounds` are profiles that were taken in turns."""
    paces = [_pace(a, b) for a, b in rounds]
    return [
        Culprit(kind, name, added, None, *calls)
        for kind in ("module", "operator")
        for name, added, calls in _grown([(a[kind], b[kind]) for a, b in rounds], paces, "time_s", added_s)
    ]


def hungrier_parts(
    rounds: Sequence[_Round], parts: tuple[dict[str, int] | None, dict[str, int] | None], added_bytes: int
) -> list[Culprit]:
    """`parts` are those of each side's peak."""
    before, after = (own or {} for own in parts)
    grown = {name: size - before.get(name, 0) for name, size in after.items()}
    found = [Culprit("part", name, None, size) for name, size in grown.items() if size >= _LEAST_SHARE * added_bytes]
    return found + [
        Culprit(kind, name, None, round(added), *calls)
        for kind in ("module", "operator")
        for name, added, calls in _grown(
            [(a[kind], b[kind]) for a, b in rounds[:1]], [1], "allocated_bytes", added_bytes
        )
    ]


def _pace(a: Costs, b: Costs) -> float:
    """How much slower the machine was in B's turn: most of a program's parts have not changed."""
    ratios = [
        b[kind][name]["time_s"] / own["time_s"]
        for kind in a
        for name, own in a[kind].items()
        if own["time_s"] and name in b[kind] and b[kind][name]["time_s"] and b[kind][name]["calls"] == own["calls"]
    ]
    return statistics.median(ratios) if len(ratios) >= 5 else 1.0


def _grown(
    rounds: Sequence[tuple[dict[str, TimeSpent], dict[str, TimeSpent]]],
    paces: Sequence[float],
    figure: Literal["time_s", "allocated_bytes"],
    whole: float,
) -> Iterator[tuple[str, float, tuple[float, float]]]:
    def growth(names: Sequence[str]) -> list[float]:
        return [
            sum(b.get(name, _NOTHING)[figure] / pace - a.get(name, _NOTHING)[figure] for name in names)
            for (a, b), pace in zip(rounds, paces, strict=True)
        ]

    groups = defaultdict(list)
    for name in dict.fromkeys(name for one in rounds for side in one for name in side):
        groups[re.sub(r"(?<![^.])\d+(?=[. ])", "*", name)].append(name)
    found = []
    for pattern, names in groups.items():
        added = statistics.median(of_rounds := sorted(growth(names)))
        if added >= _LEAST_SHARE * whole and of_rounds[len(of_rounds) // 5] > 0:
            most, leader = max((statistics.median(growth([name])), name) for name in names)
            found.append((leader, most, [leader]) if most >= _ALONE * added else (pattern, added, names))
    for name, added, names in sorted(found, key=lambda one: -one[1])[:_MOST]:
        a, b = (sum(side.get(name, _NOTHING)["calls"] for name in names) for side in rounds[0])
        yield name, added, (a, b)
