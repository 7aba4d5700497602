"""Tells from its code whether a layer may compute something else in training mode."""

import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType

from torch import nn

RATES = ("p", "dropout")  # the attributes in which torch's layers keep their share of dropped values
_NOT_IN_A_CALL = ("__init__", "__setstate__", "train", "eval", "extra_repr")
# These read their mode only to choose a kernel.
_UNAFFECTED = (nn.TransformerEncoderLayer,)


def may_depend_on_mode(layer: nn.Module) -> bool:
    """Whether the layer's own code may. Its sublayers answer for themselves."""
    for kind in type(layer).__mro__:
        if kind is nn.Module or not _reads_mode(kind):
            continue
        if not (kind.__module__.startswith("torch.nn.") and _is_unaffected(layer)):
            return True
    return False


def _is_unaffected(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p == 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout == 0
    if isinstance(layer, nn.modules.batchnorm._NormBase):
        return not layer.track_running_stats and layer.running_mean is None
    return isinstance(layer, _UNAFFECTED)


@cache
def _reads_mode(kind: type) -> bool:
    members = [member for name, member in vars(kind).items() if name not in _NOT_IN_A_CALL]
    return any("training" in (*code.co_names, *code.co_consts) for member in members for code in _code_of(member))


def _code_of(member: object) -> Iterator[CodeType]:
    """Yields the code of a method or a property, and of the functions within it."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, classmethod):
        member = member.__func__
    if callable(member):
        member = getattr(inspect.unwrap(member), "__code__", None)
    if isinstance(member, CodeType):
        yield member
        for constant in member.co_consts:
            yield from _code_of(constant)
