"""Which modules and operators account for a regression."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bench_runner.protocol import Costs, TimeSpent

_KINDS = ("module", "operator")
_LEAST_SHARE = 0.2  # of the regression
_MOST_OF_EACH_KIND = 3
_LEADER_SHARE = 0.7  # of a group's growth, for one member to be named in its place
_LEAST_PARTS_FOR_PACE = 5
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=[. ])")
_NOTHING = TimeSpent(calls=0, time_s=0, allocated_bytes=0)
_Round = tuple[Costs, Costs]  # A's and B's profile


@dataclass(frozen=True)
class Culprit:
    """A part of the model that has grown, with its figures for one step."""

    kind: str  # module, operator, or a part of the memory
    name: str  # with * for the numbers of repeated blocks
    added_s: float | None = None
    added_bytes: int | None = None
    calls_a: float | None = None
    calls_b: float | None = None


@dataclass(frozen=True)
class _Growth:
    """What one module or operator has gained, or a group of them that differ only in their numbers."""

    name: str
    added: float
    calls_a: float
    calls_b: float


def slower_parts(rounds: Sequence[_Round], added_s: float) -> list[Culprit]:
    """The modules and operators that account for `added_s`. `rounds` are interleaved profiles."""
    paces = [_pace(a, b) for a, b in rounds]
    return [
        Culprit(kind, growth.name, added_s=growth.added, calls_a=growth.calls_a, calls_b=growth.calls_b)
        for kind in _KINDS
        for growth in _largest_growths(rounds, kind, paces, "time_s", added_s)
    ]


def larger_parts(
    rounds: Sequence[_Round], parts_a: dict[str, int], parts_b: dict[str, int], added_bytes: int
) -> list[Culprit]:
    """The parts of the peak, the modules and the operators that account for `added_bytes`."""
    grown = {name: size - parts_a.get(name, 0) for name, size in parts_b.items()}
    parts = [
        Culprit("part", name, added_bytes=size) for name, size in grown.items() if size >= _LEAST_SHARE * added_bytes
    ]
    return parts + [
        Culprit(kind, growth.name, added_bytes=round(growth.added), calls_a=growth.calls_a, calls_b=growth.calls_b)
        for kind in _KINDS
        for growth in _largest_growths(rounds[:1], kind, [1], "allocated_bytes", added_bytes)
    ]


def _pace(a: Costs, b: Costs) -> float:
    """How much slower the machine was in B's turn, as told by the many parts of a program that have not changed."""
    ratios = []
    for kind, parts in a.items():
        for name, before in parts.items():
            after = b[kind].get(name, _NOTHING)
            if before["time_s"] and after["time_s"] and after["calls"] == before["calls"]:
                ratios.append(after["time_s"] / before["time_s"])
    if len(ratios) >= _LEAST_PARTS_FOR_PACE:
        return statistics.median(ratios)
    return 1.0


def _largest_growths(
    rounds: Sequence[_Round],
    kind: str,
    paces: Sequence[float],
    figure: Literal["time_s", "allocated_bytes"],
    total_added: float,
) -> list[_Growth]:
    """The few parts of one kind that have gained a large share of `total_added`, and gained in most rounds."""
    profiles = [(a[kind], b[kind]) for a, b in rounds]

    def added_by_round(names: Sequence[str]) -> list[float]:
        return [
            sum(b.get(name, _NOTHING)[figure] / pace - a.get(name, _NOTHING)[figure] for name in names)
            for (a, b), pace in zip(profiles, paces, strict=True)
        ]

    def growth_of(label: str, names: Sequence[str], added: float) -> _Growth:
        calls_a, calls_b = (sum(side.get(name, _NOTHING)["calls"] for name in names) for side in profiles[0])
        return _Growth(label, added, calls_a, calls_b)

    groups = defaultdict(list)
    for name in dict.fromkeys(name for sides in profiles for side in sides for name in side):
        groups[_BLOCK_NUMBER.sub("*", name)].append(name)
    growths = []
    for pattern, names in groups.items():
        by_round = sorted(added_by_round(names))
        added = statistics.median(by_round)
        grew_in_most_rounds = by_round[len(by_round) // 5] > 0
        if added >= _LEAST_SHARE * total_added and grew_in_most_rounds:
            added_by_leader, leader = max((statistics.median(added_by_round([name])), name) for name in names)
            if added_by_leader >= _LEADER_SHARE * added:
                growths.append(growth_of(leader, [leader], added_by_leader))
            else:
                growths.append(growth_of(pattern, names, added))
    return sorted(growths, key=lambda growth: -growth.added)[:_MOST_OF_EACH_KIND]
