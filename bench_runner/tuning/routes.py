"""Composes `optimize.routes` from the speed-ups by size that a replay's probes have measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from bench_runner.core.row import SizeFigures
from bench_runner.tuning.candidates import BY_LENGTH, ROUTES, Baseline, Candidate, Cost
from bench_runner.tuning.sizing import LEAST_GAIN

_EAGER = "eager"
_NOISE_OF_A_CALL = 0.08  # in a probe's speed-up. It falls with the root of the number of calls.
_COST_OF_A_ROUTE = 0.015  # as a share of the leader's time, which a further program has to earn
_WIDE_RANGE = 16  # the largest size over the smallest, from which a GPU may gain by a second program


@dataclass(frozen=True)
class _Routing:
    """A candidate for each range of sizes so far, and the time that they are predicted to take."""

    choices: tuple[Candidate, ...]
    time_s: float


def has_many_sizes(baseline: Baseline) -> bool:
    ranges = baseline.row.get("by_size")
    return bool(ranges and ranges[0]["from_size"] < ranges[-1]["to_size"])


def best_routing(ranked: Sequence[Candidate], baseline: Baseline) -> Candidate | None:
    """Returns a candidate with routes, if one is predicted to beat the first of `ranked` by more than the noise."""
    if not (ranked and has_many_sizes(baseline)):
        return None
    leader = ranked[0]
    times_s = {candidate: _times_by_size(candidate, baseline, leader) for candidate in ranked}
    leaders_s = sum(times_s[leader])
    if not leaders_s:
        return None
    options = [candidate for candidate in ranked if times_s[candidate] and _can_be_routed(candidate)]
    routings = []
    for base in options:
        if base.traits.mode != _EAGER:
            alike = {other: times_s[other] for other in options if _can_share_routes(base, other)}
            routings.append(_quickest(alike, _COST_OF_A_ROUTE * leaders_s))
    mixed = [routing for routing in routings if len({choice.traits.mode for choice in routing.choices}) > 1]
    best = min(mixed, key=lambda routing: routing.time_s, default=None)
    if best is None or LEAST_GAIN * best.time_s > leaders_s:
        return None
    return _as_candidate(best.choices, _ranges_of(baseline))


def with_second_program(leader: Candidate, baseline: Baseline) -> Candidate | None:
    """Returns the leader with one program for the small calls and one for the large, if the sizes are far apart."""
    ranges = _ranges_of(baseline)
    if len(ranges) < 2 or leader.traits.mode == _EAGER or not _can_be_routed(leader):
        return None
    smallest = max(1, ranges[0]["from_size"])
    largest = ranges[-1]["to_size"]
    if largest < _WIDE_RANGE * smallest:
        return None
    middle = round(math.sqrt(smallest * largest))
    return leader.tweaked({ROUTES: [{"from_size": middle, "mode": leader.traits.mode}]})


def _ranges_of(baseline: Baseline) -> list[SizeFigures]:
    return baseline.row.get("by_size") or []


def _times_by_size(candidate: Candidate, baseline: Baseline, leader: Candidate) -> list[float]:
    """Returns its time in each range, from its paired speed-ups, or nothing if it lacks one.

    Against the leader, the noise counts as a loss.
    """
    measured = {figures["from_size"]: figures["speedup"] for figures in candidate.row.get("by_size") or ()}
    times_s = []
    for figures in _ranges_of(baseline):
        speedup = 1.0 if candidate is baseline.candidate else measured.get(figures["from_size"])
        if not speedup:
            return []
        time_s = figures["time_s"] / speedup
        if candidate is not leader:
            time_s *= 1 + _NOISE_OF_A_CALL / math.sqrt(figures["calls"])
        times_s.append(time_s)
    return times_s


def _can_be_routed(candidate: Candidate) -> bool:
    """Whether a route, which names only a mode, can run it. `eager` stands for the user's own code in fp32."""
    traits = candidate.traits
    if traits.variant or set(candidate.tweaks) - {BY_LENGTH}:
        return False
    if traits.mode == _EAGER:
        return (traits.precision, traits.optimize) == ("fp32", "default") and not candidate.tweaks
    return traits.optimize == traits.mode


def _can_share_routes(base: Candidate, other: Candidate) -> bool:
    if other.traits.mode == _EAGER:
        return True
    is_between_runtimes = base.traits.cost == other.traits.cost == Cost.EXPORT
    if other is not base and not is_between_runtimes:
        return False
    return other.traits.precision == base.traits.precision and other.tweaks == base.tweaks


def _quickest(times_s: dict[Candidate, list[float]], route_s: float) -> _Routing:
    """Returns the quickest choice for all ranges, where each change from one candidate to another costs `route_s`."""
    routings = [_Routing(choices=(), time_s=0.0)]
    for range_times_s in zip(*times_s.values(), strict=True):
        longer = []
        for candidate, time_s in zip(times_s, range_times_s, strict=True):
            ways = [_extended(routing, candidate, time_s, route_s) for routing in routings]
            longer.append(min(ways, key=lambda routing: routing.time_s))
        routings = longer
    return min(routings, key=lambda routing: routing.time_s)


def _extended(routing: _Routing, candidate: Candidate, time_s: float, route_s: float) -> _Routing:
    if routing.choices and routing.choices[-1] is not candidate:
        time_s += route_s
    return _Routing((*routing.choices, candidate), routing.time_s + time_s)


def _as_candidate(choices: Sequence[Candidate], ranges: Sequence[SizeFigures]) -> Candidate:
    """Returns the first choice that is not eager, with a route at each change."""
    base = next(choice for choice in choices if choice.traits.mode != _EAGER)
    routes = []
    if choices[0] is not base:
        routes.append({"from_size": 0, "mode": _EAGER})
    for (before, after), (below, above) in zip(pairwise(choices), pairwise(ranges), strict=True):
        if after is not before:  # No call was timed between the two ranges, so the route starts halfway.
            from_size = max(below["to_size"] + 1, round(math.sqrt(below["to_size"] * above["from_size"])))
            routes.append({"from_size": from_size, "mode": after.traits.mode})
    return base.tweaked({ROUTES: routes})
