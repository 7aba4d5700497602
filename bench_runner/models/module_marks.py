"""Marks each module's forward pass in a running profile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn, profiler
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

MODULE = "module: "  # starts the name of each such range in the profile


@contextmanager
def marked_modules(model: nn.Module | None) -> Iterator[None]:
    """Records a profiler range around each call of one of the model's modules.

    The hooks are global, since a hook on a module would take a transformer off its fused path.
    """
    if model is None or torch._dynamo.utils.counters["stats"]["unique_graphs"]:  # Compiled code would trace them.
        yield
        return
    labels = {id(module): label_of(name, module) for name, module in model.named_modules()}
    open_ranges: list[Any] = []

    def enter(module: nn.Module, *_: Any) -> None:
        if id(module) in labels:
            open_ranges.append(profiler.record_function(MODULE + labels[id(module)]).__enter__())

    def leave(module: nn.Module, *_: Any) -> None:
        if id(module) in labels:
            open_ranges.pop().__exit__(None, None, None)

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield


def without_wrappers(module: nn.Module | None) -> nn.Module | None:
    """The module without bench-runner's wrappers, so that its parts have the names that its author knows."""
    while module is not None and type(module).__module__.startswith("bench_runner.") and hasattr(module, "inner"):
        module = module.get_submodule("inner")
    return module


def label_of(name: str, module: nn.Module) -> str:
    """A module's name and class, as in `layer1.0 (BasicBlock)`."""
    if name:
        return f"{name} ({type(module).__name__})"
    return type(module).__name__


def name_in_label(label: str) -> str:
    """The module's name in a label of `label_of`. It is empty for the whole model."""
    return label.rpartition(" (")[0]
