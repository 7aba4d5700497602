"""Finds which of an engine's approximations a proof's calls use. The export is allowed only those."""

from collections.abc import Callable, Sequence

from bench_runner.portable.arguments import Arguments
from bench_runner.portable.generation import Engine


def approximations_in(calls: Sequence[Arguments], engine: Engine, is_taken: Callable[[Arguments], bool]) -> list[str]:
    """Returns those of `engine.proven` without which the engine would refuse one of these calls."""

    def takes(call: Arguments, proven: set[str]) -> bool:
        engine.proven = proven
        return is_taken(call)

    on_trial = set(engine.proven)
    taken = [call for call in calls if on_trial and takes(call, on_trial)]
    needed = [name for name in sorted(on_trial) if not all(takes(call, on_trial - {name}) for call in taken)]
    engine.proven = on_trial
    return needed
