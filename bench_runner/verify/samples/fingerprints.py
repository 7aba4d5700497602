"""Takes a fingerprint of each sample of a batch, from which another process can tell how far two samples differ."""

import base64
import hashlib
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench_runner.portable.outputs import dense, members_of
from bench_runner.protocol import PartFingerprint

_SKETCH_SIZE = 64  # The distance of two sketches is that of their tensors, give or take a tenth.
_DEEPEST = 8  # An object in a sample may refer to itself.


def fingerprints(parts: dict[str, object], items: int, root: str) -> list[list[PartFingerprint]]:
    """Returns the fingerprints of each sample's parts. What belongs to the whole batch goes to its first sample.

    `root` is left out of any text, since two copies of a data set name their files by other paths.
    """
    samples: list[list[PartFingerprint]] = [[] for _ in range(max(1, items))]
    for name, part in parts.items():
        for number, leaf_name, leaf in _split(part, name, items, depth=0):
            samples[number].append(_fingerprint(leaf_name, leaf, root))
    return samples


def _split(value: object, name: str, items: int, depth: int) -> Iterator[tuple[int, str, Tensor | bytes]]:
    """Yields the leaves of a batch's part, each after the number of its sample and its name."""
    if _is_by_sample(value, items):
        assert isinstance(value, Tensor | numpy.ndarray | list | tuple)
        for number, element in enumerate(value):
            for leaf_name, leaf in _leaves(element, name, depth):
                yield number, leaf_name, leaf
    elif _as_leaf(value) is None and depth < _DEEPEST:
        for key, member in members_of(value):
            yield from _split(member, f"{name}.{key}", items, depth + 1)
    else:
        for leaf_name, leaf in _leaves(value, name, depth):
            yield 0, leaf_name, leaf


def _is_by_sample(value: object, items: int) -> bool:
    """Whether a value has one element for each sample. A list of batched tensors has one for each part."""
    if isinstance(value, Tensor):
        return value.dim() > 0 and value.size(0) == items
    if isinstance(value, numpy.ndarray):
        return value.ndim > 0 and len(value) == items
    if not isinstance(value, list | tuple) or len(value) != items:
        return False
    return not all(isinstance(element, Tensor) and _is_by_sample(element, items) for element in value)


def _leaves(value: object, name: str, depth: int) -> Iterator[tuple[str, Tensor | bytes]]:
    leaf = _as_leaf(value)
    if leaf is not None:
        yield name, leaf
    elif depth < _DEEPEST:
        for key, member in members_of(value):
            yield from _leaves(member, f"{name}.{key}", depth + 1)


def _as_leaf(value: object) -> Tensor | bytes | None:
    """Returns numbers as a tensor and text as bytes, or None for anything else, such as a container."""
    if isinstance(value, Tensor | bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace")
    if not (isinstance(value, int | float | complex) or hasattr(value, "__array_interface__")):
        return None
    array = numpy.array(value)
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    return repr(array.tolist()).encode()


def _fingerprint(name: str, leaf: Tensor | bytes, root: str) -> PartFingerprint:
    if isinstance(leaf, bytes):
        return PartFingerprint(name=name, form="text", digest=_digest(leaf.replace(root.encode(), b"")))
    tensor = dense(leaf.detach()).cpu()
    shape = list(tensor.shape)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        digest = _digest(tensor.long().numpy().tobytes())
        return PartFingerprint(name=name, form=f"whole numbers of shape {shape}", digest=digest)

    values = tensor.double().numpy().reshape(-1)
    form = f"floats of shape {shape}"
    digest = _digest(values.tobytes())
    is_finite = numpy.isfinite(values)
    if not is_finite.all():
        places = numpy.nan_to_num(numpy.where(is_finite, 0, values), nan=1, posinf=2, neginf=3)
        form += f", {(~is_finite).sum()} of them NaN or infinite (pattern {_digest(places.tobytes())[:6]})"
        values = numpy.where(is_finite, values, 0)
    sketch = base64.b64encode(_sketch(values).astype("float32").tobytes()).decode()
    return PartFingerprint(name=name, form=form, digest=digest, norm=math.sqrt(values @ values), sketch=sketch)


def _sketch(values: NDArray[numpy.float64]) -> NDArray[numpy.float64]:
    """Returns a few sums of the values, each with a fixed random sign. Such a count sketch keeps distances."""
    if len(values) <= _SKETCH_SIZE:
        return values
    signed = numpy.zeros(math.ceil(len(values) / _SKETCH_SIZE) * _SKETCH_SIZE)
    signed[: len(values)] = values * _weights(len(values).bit_length())[: len(values)]
    return signed.reshape(-1, _SKETCH_SIZE).sum(0)


@lru_cache(32)
def _weights(bits: int) -> NDArray[numpy.float32]:
    """Returns 2**bits weights near 1 or -1. With signs alone, two values that swap places could cancel out."""
    generator = numpy.random.default_rng(0)
    sizes = 0.75 + generator.random(2**bits, dtype=numpy.float32) / 2
    return numpy.where(generator.random(2**bits, dtype=numpy.float32) < 0.5, -sizes, sizes)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
