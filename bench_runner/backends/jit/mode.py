"""TorchScript, by tracing. For inference the trace is also frozen."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.mode import Mode
from bench_runner.backends.recipe import Recipe
from bench_runner.core.archives import drop_members
from bench_runner.models.precision import DTYPES, with_autocast
from bench_runner.portable import tracing
from bench_runner.status import Unsupported


class JitMode(Mode):
    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        if module.training and isinstance(module, torch.jit.ScriptModule):
            raise Unsupported("The model is TorchScript already, so in training this is optimize=default again.")
        # The trace records autocast's casts as operations, so TorchScript must not add its own.
        torch._C._jit_set_autocast_mode(False)
        self._is_training = module.training

        for layer in module.modules():
            if hasattr(type(layer), "_jit_is_scripting"):  # or a LightningModule with no trainer fails to be read
                vars(layer)["_jit_is_scripting"] = True

        trace = with_autocast(partial(tracing.trace, module), self.config.precision, self.device_type, False)
        traced, self._assumptions = trace(*inputs)
        self.note_assumptions(self._assumptions or ())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self._program: Callable[..., Any] = traced if module.training else torch.jit.freeze(traced)
        return tracing.guarded(self._program, self._assumptions)

    def takes_call(self, module: nn.Module, given: Sequence[Any], named: Mapping[str, Any]) -> bool:
        """Freezing would keep the weights of a teacher or an average as they are now."""
        return module.training and super().takes_call(module, given, named)

    def save(self, path: Path) -> None:
        torch.jit.save(self._program, path)

    def hand_over(self, folder: Path) -> Recipe:
        switches = ["switches.no_jit_autocast()"]
        if self._is_training:
            code = ["trace = lambda *inputs: tracing.trace(model, *inputs)"]
            if name := self.config.precision.autocast:
                code += [
                    f"trace = precision.in_autocast(trace, {self.device_type!r}, {DTYPES[name]}, cache_enabled=False)"
                ]
            code += ["module, traced = model, trace(*example)", *self.autocast_code()]
            return Recipe(
                [*code, "model = tracing.TracedForTraining(module, model, traced)"], switches, takes_module=True
            )
        self.save(folder / "trace.pt")
        drop_members(folder / "trace.pt", ".debug_pkl")  # the source files, with their paths
        code = ['model = torch.jit.load(folder / "trace.pt")']
        if self._assumptions is not None:
            self.write(self._assumptions, folder / "assumptions.pt")
            code += ['model = tracing.guarded(model, storage.read(folder / "assumptions.pt"))']
        return Recipe(code, switches)
