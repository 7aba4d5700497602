"""Describes a call as plain values: its form, which leaves out its tensors' sizes and values, and its digest."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy
from torch import Tensor

from bench_runner.models.state import bytes_of
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import members_of

_DEEPEST = 16


def outline_of(value: Any, depth: int = 0) -> Hashable:
    """Returns what is the same for two values that differ only in their tensors' sizes and values."""
    if isinstance(value, Tensor):
        return "tensor", value.dim(), str(value.dtype)
    if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if hasattr(value, "tobytes") and hasattr(value, "getpixel"):  # a picture of Pillow's
        return value.size, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return tuple(sorted(map(repr, value)))
    members = list(members_of(value)) if depth < _DEEPEST else []
    if members:
        kind = "mapping" if isinstance(value, Mapping) else type(value).__name__
        return kind, tuple((str(key), outline_of(member, depth + 1)) for key, member in members)
    text = repr(value)
    if " at 0x" in text and not isinstance(value, str):  # An address differs from process to process.
        return getattr(value, "__qualname__", type(value).__qualname__)
    return text


def digest_of(calls: Iterable[Any]) -> str:
    """Returns a hash of all that the calls hold."""
    digest = hashlib.sha256()
    for call in calls:
        digest.update(repr(outline_of(call)).encode())
        for tensor in tensors_within(call):
            digest.update(repr(tuple(tensor.shape)).encode())
            digest.update(bytes_of(tensor))
    return digest.hexdigest()[:16]
