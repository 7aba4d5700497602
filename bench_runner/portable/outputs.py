"""Finds the tensors in whatever a model returns."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from enum import Enum
from typing import Any

import numpy
import torch
from torch import Tensor, nn

_DEEPEST = 8  # An object in an output may refer to itself.


def tensors_in(output: Any) -> Iterator[Tensor]:
    """The tensors in an output's mappings, sequences and dataclasses."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping):
        for item in output.values():
            yield from tensors_in(item)
    elif isinstance(output, list | tuple):
        for item in output:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(output):
        yield from tensors_in(vars(output))


def main_output(output: Any, key: str | int | None = None) -> Tensor:
    """The tensor that the loss is taken on: the one at `key` (such as `aux.0`), or else the likeliest."""
    if key is None and isinstance(output, Tensor):
        return output
    if key is not None:
        for part in str(key).split("."):
            parts = _parts(output)
            if part not in parts:
                raise KeyError(f"model.output={key} is not in the output, which has: {', '.join(parts) or 'no parts'}")
            output = parts[part]
    elif usual := [name for name in ("logits", "out", "sentence_embedding") if name in _parts(output)]:
        output = _parts(output)[usual[0]]
    for tensor in tensors_in(output):
        return tensor
    raise TypeError(f"The model returned {type(output).__name__}, which holds no tensor.")


def _parts(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {str(name): item for name, item in output.items()}
    if isinstance(output, list | tuple):
        named = dict(zip(getattr(output, "_fields", ()), output, strict=False))
        return {str(index): item for index, item in enumerate(output)} | named
    return vars(output) if dataclasses.is_dataclass(output) else {}


def named_values(output: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Everything in an output that can be compared, as tensors. Each is named as `model.output` would name it."""
    if isinstance(output, Tensor):
        yield name, output
    elif isinstance(output, str):
        yield name, torch.tensor(list(output.encode()), dtype=torch.uint8)
    elif isinstance(output, bool | int | float | complex | numpy.generic | numpy.ndarray):
        array = numpy.array(output)
        if array.dtype.kind in "biufc":
            yield name, torch.from_numpy(array)
    elif depth < _DEEPEST:
        for key, part in members_of(output):
            yield from named_values(part, f"{name}.{key}".lstrip("."), depth + 1)


def members_of(output: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values one level within a container or an object."""
    if isinstance(output, Mapping):
        return output.items()
    if isinstance(output, list | tuple):
        return zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        return [(field.name, getattr(output, field.name)) for field in dataclasses.fields(output)]
    if isinstance(output, nn.Module | Enum) or callable(output):
        return ()
    return getattr(output, "__dict__", {}).items()  # of a cache or a distribution, say


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def is_finite(output: Any) -> bool:
    return all(bool(dense(tensor).isfinite().all()) for tensor in tensors_in(output))


def holds_no_numbers(output: Any) -> bool:
    """Whether it has a NaN, or nothing but infinities. Some infinities may be meant, as in masked logits."""
    tensors = [dense(tensor) for tensor in tensors_in(output) if tensor.numel()]
    return any(x.isnan().any() for x in tensors) or (bool(tensors) and all(x.isinf().all() for x in tensors))


def map_tensors(function: Callable[..., Tensor], *outputs: Any, depth: int = 0) -> Any:
    """The first output, with each tensor replaced by `function` of those that all the outputs have in its place."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return function(*outputs)
    if depth >= _DEEPEST:
        return first
    members = [dict(members_of(output)) for output in outputs]
    mapped = {}
    for key in members[0]:
        counterparts = [by_key[key] for by_key in members]
        mapped[key] = map_tensors(function, *counterparts, depth=depth + 1)
    if all(value is members[0][key] for key, value in mapped.items()):
        return first
    if isinstance(first, list | tuple):
        return getattr(first, "_make", type(first))(list(mapped.values()))
    changed = copy.copy(first)
    for key, value in mapped.items():
        if isinstance(changed, MutableMapping):
            changed[key] = value
        else:
            object.__setattr__(changed, key, value)  # also of a frozen dataclass
    return changed
