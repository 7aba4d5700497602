"""Tells from the cheaper settings whether one that the user has not listed is worth its probe."""

from collections.abc import Sequence
from dataclasses import replace

from bench_runner.status import Status
from bench_runner.tuning.candidates import Candidate, Cost, Traits

CLEAR_LOSS = 0.8  # of the best one's throughput
_MOST_FROM_COMPILING = {False: 2.0, True: 5.0}  # over eager, on a CPU and on an accelerator
_MOST_FROM_INT8 = 5.0  # over the same runtime's fp32


def why_hopeless(candidate: Candidate, others: Sequence[Candidate], on_accelerator: bool) -> str | None:
    own = candidate.traits
    if not own.is_optional:
        return None
    tried = [other for other in others if other.probes]
    best = max(other.gain for other in tried)

    def relative(**changes: object) -> Candidate | None:
        wanted = _key(replace(own, **changes))  # type: ignore[arg-type]
        return next((other for other in tried if _key(other.traits) == wanted), None)

    if plain := relative(precision="fp32", optimize="default"):
        rivals = [other.gain for other in tried if _key(other.traits)[:2] == _key(plain.traits)[:2]]
        if plain.gain < CLEAR_LOSS * max(rivals):
            return "its variant has lost in plain PyTorch"
    if own.optimize != "default" and (in_fp32 := relative(precision="fp32")):
        if all(row["status"] in (Status.UNSUPPORTED, Status.ERROR, Status.CRASHED) for row in in_fp32.probes.values()):
            return "its mode does not run in fp32"
        if 0 < in_fp32.gain * _MOST_FROM_INT8 < best:
            return "its mode is too far behind in fp32"
    eager = relative(optimize="default")
    if eager and plain and own.cost != Cost.EXPORT and eager.gain < CLEAR_LOSS * plain.gain:
        return "its precision is slow or wrong in plain PyTorch"
    if own.cost == Cost.COMPILE or own.optimize == "jit":
        alike = [one for one in tried if (one.traits.precision, one.traits.variant) == (own.precision, own.variant)]
        compiled = [one.gain for one in alike if one.traits.cost == Cost.COMPILE and one.gain]
        in_torch = [one.gain for one in alike if one.traits.cost == Cost.NONE]
        if compiled and max(compiled) < CLEAR_LOSS * best:
            return "another way to compile it has clearly lost"
        if in_torch and max(in_torch) * _MOST_FROM_COMPILING[on_accelerator] < best:
            return "it is too far behind for compiling to catch up"
    return None


def _key(traits: Traits) -> tuple[str, str, str]:
    return traits.precision, traits.optimize, traits.variant
