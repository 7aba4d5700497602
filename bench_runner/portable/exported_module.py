"""The user's module as an export knows it: how to recognise it, and how its calls map to the program's."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench_runner.portable import applied
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.binding import Binding, Keywords
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.identity import Identity
from bench_runner.portable.operations import Operations
from bench_runner.portable.output_types import Converter, converter_to, named_converter_to
from bench_runner.portable.precision import weights_to
from bench_runner.portable.probe import Probe, random_states, seeded
from bench_runner.portable.twins import OWN_FORWARD, twin_of

DESCRIPTION = "module.pt"  # in each program's folder: an ExportedModule, or why there can be none


class OtherModel(ValueError):
    """A module is not the one that was exported."""

    def __init__(self, difference: str, weight: str | None = None) -> None:
        super().__init__(
            f"This is not the model that was exported: {difference}. "
            "Load it as it was measured, in fp32, or measure and export this one."
        )
        self.difference = difference
        self.weight = weight


@dataclass(frozen=True)
class Recognised:
    """A module that has been found to be the exported one."""

    module: nn.Module
    device: torch.device | None  # None if it has no weights
    float_type: torch.dtype
    convert: Converter  # from the program's output to what its own code returns


class CallStyle(NamedTuple):
    """What decides the types of a call's output, and which of its tensors want a gradient."""

    autocast: torch.dtype | None
    dtypes: tuple[torch.dtype, ...]  # of the inputs
    gradients: tuple[bool, ...] = ()  # whether each input, and then each weight, wants one. Empty under no_grad.


@dataclass(frozen=True)
class ExportedModule:
    identity: Identity
    probe: Probe
    binding: Binding
    keywords: Keywords
    method: str  # that the program stands for
    device: torch.device
    adapter: nn.Module | None  # what was measured around the module, without it, if the program needs that
    names_outputs: bool  # The program returns the values of the module's output by name, or its only one.
    shares_weights: bool  # Loading the program is known not to write to the weights that it is given.
    autocast: torch.dtype | None = None  # under which the measured script calls it
    updated_argument: tuple[str, Sequence[Any]] | None = None  # a dict that it returns, and the keys that it sets
    operations: Operations | None = None  # on the probe, if computing that takes long

    def has_class(self, module: nn.Module) -> bool:
        return any(kind.__name__ == self.identity.class_name for kind in type(module).__mro__)

    def recognise(self, module: nn.Module, suspect: str | None = None) -> Recognised:
        """Raises OtherModel unless the module is the exported one. It is left as it is, and its hooks do not run."""
        difference = self.identity.difference(module, suspect)
        if difference:
            raise OtherModel(*difference)
        tensors = [*module.parameters(), *module.buffers()]
        device = next((x.device for x in tensors), None)
        float_type = next((x.dtype for x in module.parameters() if x.is_floating_point()), torch.float32)
        output = self._probed(module, device or torch.device("cpu"), float_type)
        return Recognised(module, device, float_type, self._converter_to(output))

    def with_operations(self, module: nn.Module) -> "ExportedModule":
        """Returns the description with the module's operations on the probe, if they can be compared."""
        recorded = replace(self, operations=self._follow(Operations.of, module, self.device, torch.float32))
        if recorded._output_by_operations(module, self.device, torch.float32) is None:
            return self
        return recorded

    def output_in_style(self, module: nn.Module, style: CallStyle) -> tuple[Converter, list[bool]] | None:
        """Returns the converter for such calls, and which output tensors want a gradient. None if the module fails."""
        try:
            with CallContext(str(self.device), tf32=False).entered(with_gradients=bool(style.gradients)):
                pairs = zip(self.probe.inputs, style.dtypes, strict=True)
                inputs = [pattern.tensor(self.device, dtype) for pattern, dtype in pairs]
                for place, is_wanted in enumerate(style.gradients[: len(inputs)]):
                    inputs[place] = inputs[place].detach().requires_grad_(is_wanted).clone()
                args, kwargs = self.probe.form.filled(inputs)
                autocast = torch.autocast(self.device.type, style.autocast, enabled=bool(style.autocast))
                with self.users_code(module) as function, seeded(self.device), autocast:
                    output = function(*args, **kwargs)
        except Exception:
            return None
        return self._converter_to(output), [x.requires_grad for x in tensors_within(output)]

    def is_same_in_its_mode(self, module: nn.Module, float_type: torch.dtype) -> bool:
        """Whether the layers that are in training mode leave the probe's result as it is, and draw nothing."""
        try:
            with (
                CallContext(str(self.device), tf32=False).entered(),
                self.users_code(module, keeps_mode=True) as function,
                seeded(self.device),
            ):
                before = random_states(self.device)
                args, kwargs = self.probe.form.filled(self.probe.tensors(self.device, float_type))
                output = function(*args, **kwargs)
                return random_states(self.device) == before and not self.probe.difference(output, float_type)
        except Exception:
            return False

    @contextmanager
    def users_code(
        self, module: nn.Module, stand_ins: Mapping[int, Tensor] = {}, keeps_mode: bool = False
    ) -> Iterator[Callable[..., Any]]:
        """Yields the method of a twin, with whatever the user has put in the place of `forward`, and no export."""
        with self._twin(module, stand_ins, keeps_mode) as twin:
            yield self._method_of(twin)

    def measured_module(self, module: nn.Module) -> nn.Module:
        """Returns the module that the program was built from, made of a twin of the user's."""
        twin = self._in_eval_mode(twin_of(module, self.identity.hooks, self.shares_weights))
        weights_to(nn.Module.to(twin, self.device), torch.float32)
        if self.adapter is None:
            return twin
        adapter = copy.deepcopy(self.adapter)
        adapter.inner = twin
        return adapter

    def _converter_to(self, output: Any) -> Converter:
        if self.names_outputs:
            return named_converter_to(output)
        return converter_to(output)

    def _probed(self, module: nn.Module, device: torch.device, float_type: torch.dtype) -> Any:
        """Returns the module's output for the probe, or one of its form. Raises OtherModel if it is another."""
        if not hasattr(module, self.method):
            raise OtherModel(f"it has no method {self.method}")
        try:
            output = self._output_by_operations(module, device, float_type)
            if output is not None:
                return output
            with CallContext(str(device), tf32=False).entered(), self.users_code(module) as function:
                output = self.probe.output_of(function, device, float_type)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise OtherModel(f"it fails on an input that the exported one takes ({error!r:.200})") from error
        problem = self.probe.difference(output, float_type)
        if problem:
            raise OtherModel(problem)
        return output

    def _output_by_operations(self, module: nn.Module, device: torch.device, float_type: torch.dtype) -> Any:
        if self.operations is None:
            return None
        return self._follow(self.operations.output_if_same, module, device, float_type)

    def _follow(
        self, follow: Callable[..., Any], module: nn.Module, device: torch.device, float_type: torch.dtype
    ) -> Any:
        """Has `follow` record or compare the module's operations on the probe."""
        with CallContext(str(device), tf32=False).entered(), self._twin(module) as twin, seeded(device):

            def call(inputs: Sequence[Tensor]) -> Any:
                args, kwargs = self.probe.form.filled(inputs)
                return self._method_of(twin)(*args, **kwargs)

            weights = {id(weight): name for name, weight in twin.named_parameters() if name in self.identity.weights}
            return follow(call, self.probe.tensors(device, float_type), weights)

    @contextmanager
    def _twin(
        self, module: nn.Module, stand_ins: Mapping[int, Tensor] = {}, keeps_mode: bool = False
    ) -> Iterator[nn.Module]:
        hooks = {**self.identity.hooks, "": [*self.identity.hooks.get("", ()), OWN_FORWARD]}
        twin = twin_of(module, hooks, stand_ins=stand_ins)
        vars(twin).update(_backward_hooks={}, _backward_pre_hooks={})  # They run around the module's own call.
        if not keeps_mode:
            self._in_eval_mode(twin)
        applied.PROBING.add(threading.get_ident())
        try:
            yield twin
        finally:
            applied.PROBING.discard(threading.get_ident())

    def _method_of(self, twin: nn.Module) -> Callable[..., Any]:
        if self.method == "forward":
            return twin
        method: Callable[..., Any] = getattr(twin, self.method)
        return method

    def _in_eval_mode(self, twin: nn.Module) -> nn.Module:
        for name, layer in twin.named_modules():
            layer.training = name in self.identity.training  # Not `eval()`, which may write to the weights, as LoRA's.
        return twin
