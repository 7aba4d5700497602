"""`model.input` and `model.labels`: the tensors that a user's model takes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from bench_runner.experiment.section import Count, Section, Text


def _shape(value: Any) -> list[int | str]:
    if not isinstance(value, list) or not all(
        size in ("batch", "chunk") or (type(size) is int and size > 0) for size in value
    ):
        raise ValueError("give a list of sizes and the words batch and chunk, such as [batch,3,chunk,chunk]")
    return value


Shape = Annotated[list[int | str], PlainValidator(_shape)]


class TensorSpec(Section):
    shape: Shape
    dtype: Literal["float", "int64", "int32", "uint8", "bool"] = "float"
    high: Count | None = None  # integers are drawn from 0 up to below this
    name: Text | None = None  # the keyword that it is passed by

    @model_validator(mode="after")
    def _integers_have_a_range(self) -> Self:
        if (self.high is None) != (self.dtype in ("float", "bool")):
            raise ValueError("an integer dtype and high, the number of values, go together")
        return self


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
