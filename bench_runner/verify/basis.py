"""What a check rests on: real input and trained weights, or stand-ins for them."""

from dataclasses import dataclass
from enum import Enum

from bench_runner.config.config import Config
from bench_runner.core.row import WeightsOrigin

DATA_SAMPLES = "the data's samples"  # for a variant of `data` alone, whose check runs no model
_ALL_REAL = "real input and weights"
_STAND_IN_WEIGHTS: dict[WeightsOrigin, str] = {
    "random": "random weights",
    "partial": "partly random weights",
    "factory": "the factory's weights",
}


class InputKind(Enum):
    """The input of a check. Each value is its words in `verified_on`."""

    REAL = ""
    NOISE = "noise"
    ONE_PICTURE = "views of one picture"


@dataclass(frozen=True)
class Basis:
    """The value of the `verified_on` column. Rows store only its text, so that text must stay as it is."""

    input: InputKind
    stand_in_weights: WeightsOrigin | None = None  # None for trained ones

    def __str__(self) -> str:
        stand_ins = []
        if self.input is not InputKind.REAL:
            stand_ins.append(self.input.value)
        if self.stand_in_weights:
            stand_ins.append(_STAND_IN_WEIGHTS[self.stand_in_weights])
        return " and ".join(stand_ins) or _ALL_REAL

    @classmethod
    def parse(cls, text: str | None) -> "Basis":
        """Reads a row's `verified_on`. A row that has none has shown nothing about real input."""
        if text is None:
            return cls(InputKind.NOISE)
        if text.startswith(InputKind.ONE_PICTURE.value):
            input_kind = InputKind.ONE_PICTURE
        elif InputKind.NOISE.value in text:
            input_kind = InputKind.NOISE
        else:
            input_kind = InputKind.REAL
        parts = text.split(" and ")
        weights = next((origin for origin, words in _STAND_IN_WEIGHTS.items() if words in parts), None)
        return cls(input_kind, weights)

    @classmethod
    def of_check(cls, config: Config, benchmark: str, weights: WeightsOrigin, used_samples: bool) -> "Basis":
        """Returns the basis of a check that has run. `used_samples` says whether it drew on a set of samples."""
        options = config.suite[benchmark]
        used_real_data = config.data.is_real and (used_samples or not options.is_training)
        if used_samples and config.verifies_on_a_picture:
            input_kind = InputKind.ONE_PICTURE
        elif config.verify.input or options.has_real_input or config.model.has_real_example or used_real_data:
            input_kind = InputKind.REAL
        else:
            input_kind = InputKind.NOISE
        return cls(input_kind, weights if are_stand_ins(weights) else None)


def are_stand_ins(weights: WeightsOrigin) -> bool:
    """Whether weights of that origin are not known to be trained ones."""
    return weights in _STAND_IN_WEIGHTS


def shares_weights(config: Config, benchmark: str, weights: WeightsOrigin) -> bool:
    """Whether a variant is checked with the weights of its first value.

    A distilled model is judged on the weights that it was trained to.
    """
    may_be_distilled = config.is_lossy(benchmark) and weights == "factory"
    return are_stand_ins(weights) and not may_be_distilled
