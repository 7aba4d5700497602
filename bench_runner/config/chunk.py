"""Chunk sizes: a length in samples or seconds, or an image's side or height and width."""

import re
from dataclasses import dataclass
from fractions import Fraction

from bench_runner.core.limits import MAX_WHOLE

FORMS = "samples (131584), seconds (7.8s), an image's side (224) or its height and width (512x1024)"

_TIME = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*(s|ms)")
_SIDES = re.compile(r"(\d+)\s*(?:[x\u00d7]\s*(\d+))?")


@dataclass(frozen=True)
class Chunk:
    """Either a duration or one or two whole numbers. What a lone number means is up to the task."""

    seconds: Fraction | None = None
    sides: tuple[int, ...] = ()

    @classmethod
    def parse(cls, value: object) -> "Chunk":
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = str(value).strip().lower()
        if match := _TIME.fullmatch(text):
            chunk = cls(seconds=Fraction(match[1]) / (1000 if match[2] == "ms" else 1))
        elif match := _SIDES.fullmatch(text):
            chunk = cls(sides=tuple(int(side) for side in match.groups() if side))
        else:
            raise ValueError(f"give {FORMS}")
        if chunk.seconds == 0 or 0 in chunk.sides:
            raise ValueError("it must be more than zero")
        if max(chunk.sides, default=0) > MAX_WHOLE:
            raise ValueError(f"the limit is {MAX_WHOLE:,}")
        return chunk

    @property
    def spelling(self) -> int | str:
        """The one way that a stored config writes this size."""
        if self.seconds is not None:
            return f"{float(self.seconds):.12f}".rstrip("0").rstrip(".") + "s"
        return self.sides[0] if len(self.sides) == 1 else f"{self.sides[0]}x{self.sides[1]}"

    def length(self, sample_rate: int | None) -> int:
        if self.seconds is None:
            return self.sides[0]
        if sample_rate is None:
            raise ValueError(f"A chunk of {self.spelling} needs a sample rate. Set model.sample_rate.")
        return max(1, round(self.seconds * sample_rate))
