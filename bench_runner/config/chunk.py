"""Chunk sizes: a length in samples or seconds, or an image's side or height and width."""

import re
from dataclasses import dataclass
from fractions import Fraction

from bench_runner.core.limits import MAX_WHOLE

FORMS = "samples (131584), seconds (7.8s), an image's side (224) or its height and width (512x1024)"

_TIME = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*(s|ms)")
_SIDES = re.compile(r"(\d+)\s*(?:[x\u00d7]\s*(\d+))?")
_UNITS_PER_SECOND = {"s": 1, "ms": 1000}


@dataclass(frozen=True)
class Chunk:
    """Either a duration or one or two whole numbers. What a lone number means is up to the task."""

    seconds: Fraction | None = None
    sides: tuple[int, ...] = ()

    @classmethod
    def parse(cls, value: object) -> "Chunk":
        """Reads one of `FORMS`. A ValueError's message is the reason, to follow the key and the value."""
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = str(value).strip().lower()
        duration = _TIME.fullmatch(text)
        sides = _SIDES.fullmatch(text)
        if duration:
            amount, unit = duration.groups()
            chunk = cls(seconds=Fraction(amount) / _UNITS_PER_SECOND[unit])
        elif sides:
            chunk = cls(sides=tuple(int(side) for side in sides.groups() if side))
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
        if len(self.sides) == 1:
            return self.sides[0]
        height, width = self.sides
        return f"{height}x{width}"

    def length(self, sample_rate: int | None) -> int:
        """Returns the chunk's length in samples."""
        if self.seconds is None:
            return self.sides[0]
        if sample_rate is None:
            raise ValueError(f"A chunk of {self.spelling} needs a sample rate. Set model.sample_rate.")
        return max(1, round(self.seconds * sample_rate))
