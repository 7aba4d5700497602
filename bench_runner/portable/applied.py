"""The exports that are applied to modules in this process: `remove` and `calls`. This module imports no torch."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from bench_runner.portable.call_counts import CallCounts, Calls, total

if TYPE_CHECKING:
    from torch import nn

Net = TypeVar("Net")


class Applied(Protocol):
    """A replaced `forward`. It may come from another export's copy of this package."""

    module: "nn.Module"
    counts: CallCounts
    method: str
    __wrapped__: Callable[..., object]  # what it has replaced
    wraps_attribute: bool  # That was no method of the class.

    def __call__(self, *args: object, **kwargs: object) -> object: ...

    def remove(self) -> None: ...


# Each export has its own copy of this package, so what they share lies outside it.
ALL: weakref.WeakSet[Applied] = vars(sys).setdefault("_applied_exports", weakref.WeakSet())
# The threads in which a module is being examined, which must be by its own code.
PROBING: set[int] = vars(sys).setdefault("_probing_threads", set())
# The copies of users' modules that programs and probes run, by their ids. `run.py` must not take them for the script's.
TWINS: weakref.WeakValueDictionary[int, object] = vars(sys).setdefault("_export_twins", weakref.WeakValueDictionary())


def modules_in(net: object) -> list["nn.Module"]:
    """Returns the modules within a module, or within an object that holds some, such as a pipeline."""
    holders = [net]
    if not hasattr(net, "named_modules"):
        holders = list(getattr(net, "__dict__", {}).values())
    modules = [module for holder in holders if hasattr(holder, "named_modules") for _, module in holder.named_modules()]
    if isinstance(net, type) or not modules:
        raise TypeError(f"Give your torch.nn.Module, or a pipeline that holds it. This is a {type(net).__name__}.")
    return list({id(module): module for module in modules}.values())


def applied_in(net: object) -> list[Applied]:
    ids = set(map(id, modules_in(net)))
    return [forward for forward in list(ALL) if id(forward.module) in ids]


def remove(net: Net) -> Net:
    for forward in applied_in(net):
        forward.remove()
    return net


def calls(net: object) -> Calls:
    """Returns the counts of what `load` returned, or of the exports that are applied within a module."""
    members = [net]
    if hasattr(net, "separate") and not hasattr(net, "named_modules"):
        members = [passes.run for passes in getattr(net, "models", ())]
    counts = [getattr(member, "counts", None) for member in members]
    loaded = [member.so_far() for member in counts if member is not None and hasattr(member, "so_far")]
    return total(loaded or [forward.counts.so_far() for forward in applied_in(net)])
