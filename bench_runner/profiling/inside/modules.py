"""Names a script's outermost modules, and counts their calls."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from bench_runner.portable.outermost import ModuleCall, tensors_in
from bench_runner.portable.wrapping import is_optimized, unwrapped
from bench_runner.scripts.place import Place

_MOST_SHAPES = 4096
_SHOWN_SHAPES = 5
_COUNTED_TOGETHER = 32  # calls, so that they share the cost of cold caches

_Shapes = tuple[tuple[int, ...], ...]


class WatchedModule:
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = weakref.ref(module)
        self.kind = _kind_of(module)
        self.parameters = _count_parameters(module)
        self.is_model = _is_model(module)  # A loss or a transform is none.
        self.device = _device_of(module)
        self.time_s = 0.0
        self._calls: Counter[tuple[str, int, str]] = Counter()
        self._shapes: Counter[_Shapes] = Counter()
        self._uncounted: list[tuple[Place, str, Sequence[tuple[int, ...]]]] = []

    def note_call(self, call: ModuleCall, place: Place) -> None:
        tensors = tensors_in((*call.args, *call.kwargs.values()))
        shapes = [(tensor.size(0),) if tensor.is_nested else tensor.shape for tensor in tensors]
        self._uncounted.append((place, call.method, shapes))
        if len(self._uncounted) >= _COUNTED_TOGETHER:
            self._count()
        if self.device is None and tensors:
            self.device = tensors[0].device

    def _count(self) -> None:
        calls = self._uncounted
        self._uncounted = []
        for place, method, shapes in calls:
            self._calls[place.file, place.line, method] += 1
            if len(self._shapes) < _MOST_SHAPES or tuple(shapes) in self._shapes:
                self._shapes[tuple(shapes)] += 1

    def to_json(self) -> dict[str, Any]:
        self._count()
        file, line, method = self._calls.most_common(1)[0][0]
        module = self.module()
        if module is not None:
            self.parameters = _count_parameters(module)  # A lazy module has them by now.
        return {
            "name": self.name,
            "method": method,
            "file": file,
            "line": line,
            "parameters": self.parameters,
            "calls": self._calls.total(),
            "shapes": [[list(shape) for shape in shapes] for shapes, _ in self._shapes.most_common(_SHOWN_SHAPES)],
            "distinct_shapes": len(self._shapes),
            "time_s": self.time_s,
            "device": str(self.device or "cpu"),
        }

    def was_called(self) -> bool:
        return bool(self._calls or self._uncounted)


class WatchedModules:
    """A module is the same whether it is called directly, compiled or through DDP."""

    def __init__(self) -> None:
        self.all: list[WatchedModule] = []
        self._by_id: dict[int, tuple[weakref.ref[nn.Module], WatchedModule]] = {}

    def of(self, module: nn.Module) -> WatchedModule:
        known = self._by_id.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        watched = self._find(unwrapped(module))
        key = id(module)
        self._by_id[key] = (weakref.ref(module, lambda _: self._by_id.pop(key, None)), watched)
        return watched

    def _find(self, module: nn.Module) -> WatchedModule:
        kind = _kind_of(module)
        alike = [watched for watched in self.all if watched.kind == kind]
        for watched in alike:
            if watched.module() is module:
                return watched
        for watched in alike:
            # Scripts make a loss anew in each step, or a model for each fold.
            if watched.module() is None and watched.parameters == _count_parameters(module):
                watched.module = weakref.ref(module)
                return watched
        name = kind
        if alike:
            name = f"{kind}_{len(alike) + 1}"
        watched = WatchedModule(name, module)
        self.all.append(watched)
        return watched


def is_compiled(module: nn.Module) -> bool:
    return any(is_optimized(layer) or vars(layer).get("_compiled_call_impl") for layer in module.modules())


def _kind_of(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", type(module).__name__)
    return type(module).__name__


def _count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _is_model(module: nn.Module) -> bool:
    if next(module.parameters(), None) is not None or isinstance(module, torch.jit.ScriptModule):
        return True
    return any("quantized" in type(layer).__module__ for layer in module.modules())


def _device_of(module: nn.Module) -> torch.device | None:
    devices = (weight.device for weight in module.parameters() if weight.device.type != "meta")
    return next(devices, None)
