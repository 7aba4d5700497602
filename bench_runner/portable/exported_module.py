"""The user's module as an export knows it: how to recognise it, and how its calls map to the program's."""

import copy
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bench_runner.portable import applied
from bench_runner.portable.binding import Binding, Keywords
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.identity import Identity
from bench_runner.portable.output_types import Converter, converter_to, named_converter_to
from bench_runner.portable.precision import weights_to
from bench_runner.portable.probe import Probe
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
        problem = self.probe.difference(output, float_type)
        if problem:
            raise OtherModel(problem)
        convert = named_converter_to(output) if self.names_outputs else converter_to(output)
        return Recognised(module, device, float_type, convert)

    def measured_module(self, module: nn.Module) -> nn.Module:
        """Returns the module that the program was built from, made of a twin of the user's."""
        twin = self._in_eval_mode(twin_of(module, self.identity.hooks, self.shares_weights))
        weights_to(nn.Module.to(twin, self.device), torch.float32)
        if self.adapter is None:
            return twin
        adapter = copy.deepcopy(self.adapter)
        adapter.inner = twin
        return adapter

    def _probed(self, module: nn.Module, device: torch.device, float_type: torch.dtype) -> Any:
        """Returns the module's output for the probe, through whatever the user has put in the place of `forward`."""
        if not hasattr(module, self.method):
            raise OtherModel(f"it has no method {self.method}")
        hooks = {**self.identity.hooks, "": [*self.identity.hooks.get("", ()), OWN_FORWARD]}
        applied.PROBING.add(threading.get_ident())
        try:
            with CallContext(str(device), tf32=False).entered():
                twin = self._in_eval_mode(twin_of(module, hooks))
                function = twin if self.method == "forward" else getattr(twin, self.method)
                return self.probe.output_of(function, device, float_type)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise OtherModel(f"it fails on an input that the exported one takes ({error!r:.200})") from error
        finally:
            applied.PROBING.discard(threading.get_ident())

    def _in_eval_mode(self, twin: nn.Module) -> nn.Module:
        for name, layer in twin.named_modules():
            layer.training = name in self.identity.training  # Not `eval()`, which may write to the weights, as LoRA's.
        return twin
