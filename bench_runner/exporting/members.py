"""What an export's code is written from: each saved program, and how it separates tracks."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.backends.recipe import Recipe
from bench_runner.portable.calling import Argument, Takes
from bench_runner.portable.separator import Passes


@dataclass(frozen=True)
class Member:
    """One saved program. Only a bag of models, in `track`, has several."""

    part: str  # its name in the saved module
    folder: str
    recipe: Recipe
    arguments: Sequence[Argument]
    is_quantized: bool  # Its module is in its folder.
    class_name: str = ""  # of the user's module that it stands for
    takes: Takes = "any size"
    splits_batches: bool = False
    warm_up_calls: int = 0
    keeps_state: bool = False
    changes_inputs: bool = False
    may_overflow: bool = False
    pads_as_eager: bool = False


@dataclass(frozen=True)
class Tracks:
    """How an export separates whole tracks."""

    passes: Sequence[Passes]  # of each member
    sample_rate: int
    channels: int
    sources: Sequence[str] | None
    output_key: str | int | None

    def keywords(self) -> str:
        """Returns the keywords of `Separator`, as code."""
        keywords = [f"sample_rate={self.sample_rate}", f"channels={self.channels}"]
        if self.sources:
            keywords.append(f"sources={list(map(str, self.sources))}")
        if self.output_key is not None:
            keywords.append(f"output_key={self.output_key!r}")
        return ", ".join(keywords)
