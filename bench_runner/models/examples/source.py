"""What makes a model's input, where shapes alone cannot describe it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Use = Literal["inference", "training", "generation"]


@dataclass(frozen=True)
class InputRequest:
    batch_size: int
    sides: tuple[int, ...]  # of the chunk, if there is one
    use: Use
    seed: int
    call: int = 0  # 0 is the input that is timed. Later ones are verified on.
    file: str | None = None  # to take the values from
    half: int | None = None  # of that file, if something else has the other


class ExampleSource(ABC):
    """It holds no reference to the model's weights."""

    takes_batch = takes_chunk = True
    reads_files = False  # whether it takes `InputRequest.file`
    warnings: Sequence[str] = ()  # about what it has made

    @abstractmethod
    def make(self, asked: InputRequest) -> Any:
        """One argument, a tuple of them, or a mapping of keywords."""
