"""The share of a model's answers that a setting keeps. Those are labels, nearest neighbours or boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Things = Literal["labels", "neighbours", "boxes"]
LEAST_EMBEDDINGS = 20  # distinct ones, for their neighbours to mean something
_COLUMNS: dict[Things, str] = {
    "labels": "label_agreement",
    "neighbours": "neighbour_agreement",
    "boxes": "box_agreement",
}


@dataclass(frozen=True)
class Agreement:
    things: Things
    share: float

    def __str__(self) -> str:
        return f"{self.share:.1%} of {self.things} agree"


def agreement_of(columns: Mapping[str, object]) -> Agreement | None:
    """Returns the agreement among a row's or a comparison's columns. A model has at most one kind."""
    for things, column in _COLUMNS.items():
        share = columns.get(column)
        if isinstance(share, int | float):
            return Agreement(things, share)
    return None
