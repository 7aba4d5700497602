"""`model.input` and `model.labels`: the tensors that a user's model takes."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, SerializerFunctionWrapHandler, model_serializer, model_validator

from bench_runner.config.section import Count, Section, Text, Whole


def _shape(value: Any) -> list[int | str]:
    if not isinstance(value, list) or not all(
        size in ("batch", "chunk") or (type(size) is int and size > 0) for size in value
    ):
        raise ValueError("give a list of sizes and the words batch and chunk, such as [batch,3,chunk,chunk]")
    return value


def _fill(value: Any) -> int | float | str:
    if value in ("batch", "chunk"):
        return str(value)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("give a number, true, false, or one of the words batch and chunk")
    return int(value) if value == int(value) and abs(value) < 2**63 else value  # 1, 1.0 and true are one experiment.


Shape = Annotated[list[int | str], PlainValidator(_shape)]
Fill = Annotated[int | float | str, PlainValidator(_fill)]
_RANGES = {"bool": (0, 1), "uint8": (0, 255), "int32": (-(2**31), 2**31 - 1), "int64": (-(2**63), 2**63 - 1)}


class TensorSpec(Section):
    shape: Shape
    dtype: Literal["float", "int64", "int32", "uint8", "bool"] = "float"
    high: Count | None = None  # integers are drawn from `low` up to below this
    name: Text | None = None  # the keyword that it is passed by
    low: Whole | None = None  # default: 0
    fill: Fill | None = None  # the one value of all its elements

    @model_validator(mode="after")
    def _values_suit_the_type(self) -> Self:
        if self.fill is None and (self.high is None) != (self.dtype in ("float", "bool")):
            raise ValueError("an integer dtype and high, the number of values, go together")
        if self.fill is not None and (self.low, self.high) != (None, None):
            raise ValueError("give fill, or low and high, but not both")
        if self.low is not None and (self.high is None or self.low >= self.high):
            raise ValueError("low needs an integer dtype and a high above it, since high itself is never drawn")
        least, most = _RANGES.get(self.dtype, (0, 0))
        for key, value in (("fill", self.fill), ("low", self.low)):
            if (
                self.dtype != "float"
                and isinstance(value, int | float)
                and not (least <= value <= most and value % 1 == 0)
            ):
                raise ValueError(f"{key} must be a whole number from {least} to {most} for {self.dtype}")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_values(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Nulls within a list are hashed, so they would change the signatures of stored experiments."""
        return {key: value for key, value in serialize(self).items() if value is not None or key not in ("low", "fill")}


def _one(value: Any) -> Any:
    return {"shape": value} if isinstance(value, list) else value


def _several(value: Any) -> Any:
    """Takes one shape, one spec, a list of either, or a mapping from keywords to either."""
    if isinstance(value, dict) and "shape" not in value:
        return [{**_one(spec), "name": name} if isinstance(spec, list | dict) else spec for name, spec in value.items()]
    if isinstance(value, list) and value and all(isinstance(spec, list | dict) for spec in value):
        return [_one(spec) for spec in value]
    return [value if isinstance(value, dict) else {"shape": _shape(value)}]


Labels = Annotated[TensorSpec, BeforeValidator(_one)]
Inputs = Annotated[list[TensorSpec], BeforeValidator(_several)]


def image(channels: int = 3) -> list[TensorSpec]:
    return [TensorSpec(shape=["batch", channels, "chunk", "chunk"])]


def audio(channels: int = 2) -> list[TensorSpec]:
    return [TensorSpec(shape=["batch", channels, "chunk"])]
