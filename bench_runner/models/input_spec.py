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
    if value == int(value) and abs(value) < 2**63:
        return int(value)  # 1, 1.0 and true are one experiment.
    return value


Shape = Annotated[list[int | str], PlainValidator(_shape)]
Fill = Annotated[int | float | str, PlainValidator(_fill)]
_RANGES = {"bool": (0, 1), "uint8": (0, 255), "int32": (-(2**31), 2**31 - 1), "int64": (-(2**63), 2**63 - 1)}


class TensorSpec(Section):
    """The shape and type of one input or target, and which values to make up for it."""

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
        if self.dtype == "float":
            return self
        least, most = _RANGES[self.dtype]
        for key, value in (("fill", self.fill), ("low", self.low)):
            if isinstance(value, int | float) and not (least <= value <= most and value % 1 == 0):
                raise ValueError(f"{key} must be a whole number from {least} to {most} for {self.dtype}")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_values(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out an unset `low` or `fill`. Nulls within a list are hashed, so stored signatures would change."""
        return {key: value for key, value in serialize(self).items() if value is not None or key not in ("low", "fill")}


def _as_spec(value: Any) -> Any:
    """Turns a bare shape into the keys of a spec."""
    if isinstance(value, list):
        return {"shape": value}
    return value


def _as_specs(value: Any) -> list[Any]:
    """Turns one shape, one spec, a list of either, or a mapping from keywords to either into a list of specs."""
    if isinstance(value, dict):
        if "shape" in value:
            return [value]
        return [_with_name(spec, name) for name, spec in value.items()]
    if isinstance(value, list) and value and all(isinstance(spec, list | dict) for spec in value):
        return [_as_spec(spec) for spec in value]
    return [{"shape": _shape(value)}]


def _with_name(spec: Any, name: str) -> Any:
    if not isinstance(spec, list | dict):
        return spec  # for pydantic to refuse
    return {**_as_spec(spec), "name": name}


Labels = Annotated[TensorSpec, BeforeValidator(_as_spec)]
Inputs = Annotated[list[TensorSpec], BeforeValidator(_as_specs)]


def image(channels: int = 3) -> list[TensorSpec]:
    """The inputs of a model that takes a batch of images."""
    return [TensorSpec(shape=["batch", channels, "chunk", "chunk"])]


def audio(channels: int = 2) -> list[TensorSpec]:
    """The inputs of a model that takes a batch of waveforms."""
    return [TensorSpec(shape=["batch", channels, "chunk"])]
