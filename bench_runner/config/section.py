"""What every section of the typed config shares: its base class and its value types."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from bench_runner.config.chunk import Chunk
from bench_runner.core import units
from bench_runner.core.limits import MAX_THREADS, MAX_WHOLE


class Section(BaseModel):
    """A frozen section of the config that takes no unknown key. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _not_a_number(value: Any) -> Any:
    if isinstance(value, int | float):
        # YAML has already lost the spelling: 0123 became 83, and 955717e8 a float.
        raise ValueError("this key holds text, so put the value in quotes in the YAML file")
    return value


def _within(value: float, limit: int, hint: str = "") -> Any:
    if value > limit:
        raise ValueError(f"the limit is {limit:,}{hint}")
    return value


def at_most(limit: int, hint: str = "") -> AfterValidator:
    """Returns a validator that refuses a larger number, with `hint` at the end of its message."""
    return AfterValidator(lambda value: _within(value, limit, hint))


def _auto_or_from(least: int, limit: int = MAX_WHOLE) -> PlainValidator:
    """Returns a validator that takes `auto`, or a whole number from `least` to `limit`."""

    def check(value: Any) -> Any:
        if value == "auto":
            return value
        if isinstance(value, str) and value.isdecimal():
            value = int(value)
        if type(value) is not int or value < least:  # A bool is an instance of int.
            raise ValueError(f"give auto, or a whole number from {least}")
        return _within(value, limit)

    return PlainValidator(check)


def _size(value: Any) -> Any:
    if isinstance(value, str):
        return units.parse_size(value)
    return value


def _chunk_size(value: Any) -> int | str:
    return Chunk.parse(value).spelling


def _chunk_size_or_zero(value: Any) -> int | str:
    if value in (0, "0", "0s"):
        return 0
    return _chunk_size(value)


Integer = Annotated[int, BeforeValidator(_not_bool)]  # for a key with a limit of its own
Whole = Annotated[Integer, at_most(MAX_WHOLE)]
Count = Annotated[Integer, Field(ge=1), at_most(MAX_WHOLE)]
Bytes = Annotated[Count, BeforeValidator(_size)]
Threads = Annotated[Integer, Field(ge=1), at_most(MAX_THREADS)]
Positive = Annotated[float, BeforeValidator(_not_bool), Field(gt=0)]
NotNegative = Annotated[float, BeforeValidator(_not_bool), Field(ge=0)]
Text = Annotated[str, BeforeValidator(_not_a_number), Field(min_length=1)]
AutoCount = Annotated[Literal["auto"] | int, _auto_or_from(1)]
AutoWhole = Annotated[Literal["auto"] | int, _auto_or_from(0)]
AutoThreads = Annotated[Literal["auto"] | int, _auto_or_from(1, MAX_THREADS)]
ChunkSize = Annotated[int | str, PlainValidator(_chunk_size)]
Shift = Annotated[int | str, PlainValidator(_chunk_size_or_zero)]
