"""TorchScript, by tracing. For inference the trace is also frozen."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench_runner.backends.mode import Mode
from bench_runner.backends.program import Forward, Program, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.workload import Workload
from bench_runner.core.archives import drop_members
from bench_runner.models.precision import DTYPES, with_autocast
from bench_runner.portable import tracing
from bench_runner.portable.assumptions import Assumption
from bench_runner.status import Unsupported

_SWITCHES = ("switches.no_jit_autocast()",)


class JitMode(Mode):
    """Traces the module on the workload's example."""

    def build(self, module: nn.Module, workload: Workload) -> Program:
        if module.training and isinstance(module, torch.jit.ScriptModule):
            raise Unsupported("The model is TorchScript already, so in training this is optimize=default again.")
        # The trace records autocast's casts as operations, so TorchScript must not add its own.
        torch._C._jit_set_autocast_mode(False)

        for layer in module.modules():
            if hasattr(type(layer), "_jit_is_scripting"):  # or a LightningModule with no trainer fails to be read
                vars(layer)["_jit_is_scripting"] = True

        trace = partial(tracing.trace, module)
        trace_with_casts = with_autocast(trace, self.config.precision, self.device_type, cache_enabled=False)
        traced, assumptions = trace_with_casts(*workload.example.tensors)
        if module.training:
            return TrainingTrace(self, traced, assumptions)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            frozen = torch.jit.freeze(traced)
        return Trace(self, frozen, assumptions)

    def takes_call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        # Freezing would keep the weights of a teacher or an average as they are now.
        return module.training and super().takes_call(module, args, kwargs)


class Trace(Program):
    """A trace, which raises for an input that breaks one of its `assumptions`."""

    def __init__(self, mode: Mode, traced: Forward, assumptions: Sequence[Assumption] | None) -> None:
        super().__init__(mode.config, tracing.guarded(traced, assumptions))
        self.notes.note_assumptions(assumptions or ())
        self._mode = mode
        self._traced = traced
        self._assumptions = assumptions

    def save(self, path: Path) -> None:
        torch.jit.save(self._traced, path)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        self.save(folder / "trace.pt")
        drop_members(folder / "trace.pt", ".debug_pkl")  # the source files, with their paths
        code = ['model = torch.jit.load(folder / "trace.pt")']
        if self._assumptions is not None:
            write(self._assumptions, folder / "assumptions.pt")
            code.append('model = tracing.guarded(model, storage.read(folder / "assumptions.pt"))')
        return Recipe(code, _SWITCHES)


class TrainingTrace(Trace):
    """A trace that shares the module's weights. An export traces the user's own module again, so it holds no file."""

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        code = ["trace = lambda *inputs: tracing.trace(model, *inputs)"]
        autocast = self.config.precision.autocast
        if autocast:
            arguments = f"{self._mode.device_type!r}, {DTYPES[autocast]}, cache_enabled=False"
            code.append(f"trace = precision.in_autocast(trace, {arguments})")
        code.append("module, traced = model, trace(*example)")
        code += self._mode.autocast_code()
        code.append("model = tracing.TracedForTraining(module, model, traced)")
        return Recipe(code, _SWITCHES, takes_module=True)
