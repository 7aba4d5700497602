"""One program's share of a model: a submodule, with the calls that it is built for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.mode import Mode
from bench_runner.backends.partial.survey import Shapes, record_arguments
from bench_runner.backends.workload import Inputs, Workload
from bench_runner.models.precision import with_autocast
from bench_runner.models.state import random_state_kept, state_kept
from bench_runner.portable.fast_parts import Form, PartCall, Template, form_of


@dataclass(frozen=True)
class Part:
    call: PartCall
    arguments: Template
    workload: Workload  # of the tensors in those arguments


@dataclass(frozen=True)
class WholeModel:
    """The model that parts are taken from."""

    mode: Mode
    module: nn.Module
    workload: Workload

    @property
    def forward(self) -> Callable[..., Any]:
        """The eager forward pass, in the precision that the code between the parts runs in."""
        mode = self.mode
        return with_autocast(self.module, mode.spec.precision_in_torch(mode.config.precision), mode.device_type)

    @contextmanager
    def left_as_it_is(self) -> Iterator[None]:
        with state_kept(self.module), random_state_kept(), torch.no_grad():
            yield

    @contextmanager
    def alone(self, part: Part) -> Iterator[nn.Module]:
        """Yields the part as a model of its own. Meanwhile the mode names it apart, and calibrates on its inputs."""
        context = self.mode.context
        call = part.call
        alone = _Alone(self.module.get_submodule(call.path), call.path, part.arguments)
        if self.module in context.quantized_names:
            context.quantized_names[alone] = name_for(context.quantized_names[self.module], call.path, call.form)

        def calibration(_: Inputs) -> list[Inputs]:
            batches = self._inputs_of(call, context.calibration(self.workload.example.tensors))
            return batches or [known.tensors for known in part.workload.calls]

        self.mode.context = replace(
            context,
            code_name=name_for(context.code_name, call.path, call.form),
            output_key=None,
            is_part=True,
            calibration=calibration,
            calibration_name=name_for(context.calibration_name, call.path, call.form),
        )
        try:
            yield alone
        finally:
            self.mode.context = context

    def _inputs_of(self, call: PartCall, passes: list[Inputs]) -> list[Inputs]:
        submodule = self.module.get_submodule(call.path)

        def is_wanted(_: nn.Module, form: Form, shapes: Shapes) -> bool:
            return form == call.form and call.shapes.covers(shapes)

        with self.left_as_it_is():
            return record_arguments(self.forward, passes, [submodule], is_wanted)[submodule, call.form]


class _Alone(nn.Module):
    """Takes a submodule's tensors by position, and returns the new ones of its output.

    It holds the submodule at its path in the model, so that the layers keep their names.
    """

    def __init__(self, submodule: nn.Module, path: str, arguments: Template) -> None:
        super().__init__()
        *outer_names, name = path.split(".")
        holder: nn.Module = self
        for outer_name in outer_names:
            holder.add_module(outer_name, nn.Module())
            holder = holder.get_submodule(outer_name)
        self.eval()  # before it holds the submodule, whose layers keep their own modes
        holder._modules[name] = submodule
        self._path = path
        self._arguments = arguments

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self._arguments.filled(inputs)
        submodule = self.get_submodule(self._path)
        # Only torch's own hooks are left, which compute its weights. A `__call__` of the user's has run already.
        function = submodule if submodule._forward_pre_hooks else submodule.forward
        tensors = list(inputs)
        form_of(function(*args, **kwargs), tensors)
        return tuple(tensors[len(inputs) :])
