"""What a data set is asked for, and what it offers a loader."""

import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from bench_runner.models.images.preprocessing import Preprocessing


@dataclass(frozen=True)
class Wanted:
    """What a data set is asked for: the items that the model takes, for training or for evaluation."""

    shape: tuple[int, ...]  # of one item of its first input
    batch_size: int  # on this rank
    is_training: bool
    seed: int
    num_classes: int | None = None
    sample_rate: int | None = None
    sources: Sequence[str] | None = None
    example: Sequence[Tensor] = field(default=(), repr=False)  # a batch of noise
    with_dotted: bool = True  # whether the signature covers names such as "...Baby One More Time"
    warn: Callable[[str], None] = field(default=warnings.warn, repr=False)  # adds to the row's warnings
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    needs_labels: bool = True
    class_names: Sequence[Sequence[str]] = ()  # for each of the model's classes, the names that it goes by


class Items(ABC):
    """A data set, with reading kept apart from transforming, so that each can be timed."""

    has_one_input = False  # Then whatever follows it in an item is a target.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Any:
        """Reads and decodes one item."""

    def transform(self, item: Any, rng: random.Random) -> Any:
        """Augments or resizes an item that `read` returned.

        The generator is seeded by the epoch and the index, so that workers and formats change no batch.
        """
        return item

    def transforming_s(self) -> float | None:
        """The time so far that `read` has spent on transforms. None if that cannot be told from the reading."""
        return 0.0

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)


class Stream(IterableDataset[Any]):
    """A data set without indices that collates its items itself."""

    @abstractmethod
    def collate(self, items: list[Any]) -> Any: ...
