"""How a stored probe records its part in a search: in `verify.stage`, which only this module reads and writes for it.

The key also tells the check which half of the real input to use, and how thorough to be.
"""

from enum import StrEnum

from bench_runner.core.row import Row
from bench_runner.core.tree import Tree


class Stage(StrEnum):
    SCREEN = "screen"  # a quick comparison with the baseline
    CONFIRM = "confirm"  # the whole check and fresh pairs, on input that the search did not use


def stage_of(row: Row) -> Stage | None:
    """Returns the stage that a row was measured in. None for an ordinary row, and for most with no baseline."""
    stage = row["config"]["verify"].get("stage")
    if not stage:
        return None
    return Stage(stage)


def set_stage(plain: Tree, stage: Stage) -> None:
    plain["verify"]["stage"] = stage.value
