"""What makes a model's input, where shapes alone cannot describe it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Use = Literal["inference", "training", "generation"]
Modality = Literal["image", "audio", "text"]


@dataclass(frozen=True)
class InputRequest:
    """The batch that a source is asked to make. An export stores these fields by name."""

    batch_size: int
    sides: tuple[int, ...]  # the sizes of the chunk's dimensions, if there is a chunk
    use: Use
    seed: int
    call: int = 0  # 0 is the input that is timed. Later ones are verified on.
    file: str | None = None  # to take the values from
    half: int | None = None  # which half of that file, 0 or 1, if calibration and verification share it


class ExampleSource(ABC):
    """Makes a model's input on request. It holds no reference to the model's weights."""

    takes_batch = True  # whether it reads `InputRequest.batch_size`
    takes_chunk = True  # likewise for `sides`
    reads_files = False  # likewise for `file`
    warnings: Sequence[str] = ()  # about what it has made

    @abstractmethod
    def make(self, request: InputRequest) -> Any:
        """Returns one argument, a tuple of them, or a mapping of keywords."""
