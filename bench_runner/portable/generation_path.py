"""Takes a call of the user's `generate` to the export's engine."""

from collections.abc import Callable, Sequence
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.portable.exported_module import ExportedModule, Recognised
from bench_runner.portable.fast_path import PLAIN_TENSORS, GuardedPath, RunnerLoader
from bench_runner.portable.generating import EngineRunner
from bench_runner.portable.module_methods import without_hook
from bench_runner.status import NotFast


class ExportedGenerator(ExportedModule):
    """A model whose `generate` was exported. Its probe is one forward pass, which no option of decoding changes."""

    def _method_of(self, twin: nn.Module) -> Callable[..., Any]:
        return lambda **inputs: twin(**inputs).logits


class GenerationPath(GuardedPath[EngineRunner]):
    """An engine as it stands for one model of the user's."""

    def __init__(self, exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader) -> None:
        from transformers import GenerationMixin

        super().__init__(exported, recognised, load_runner)
        self._float_type = recognised.float_type
        self._steps = {name for name, value in vars(GenerationMixin).items() if callable(value)} - {"generate"}
        self._replaced = self._replaced_by_subclass()
        if _has_other_generate(self.module):
            self._replaced.add("generate")

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        own_type = self._autocast_of_call() or self._float_type
        if own_type != torch.float32 and not self.runner.may_change_words:
            raise NotFast(
                f"Your model computes in {own_type}, and the export gives the words of fp32, which may be others. "
                "Load it with dtype=torch.float32"
            )
        self._monitor.converter()  # which raises if the module has changed
        replaced = self._replaced or self._steps.intersection(vars(self.module))
        if replaced:
            raise NotFast(f"The model has a {min(replaced)} of its own, which the export would skip")
        for x in chain(args, kwargs.values()):
            if isinstance(x, Tensor):
                self._check(x)
        return self.runner.generate(self.module, args, kwargs)

    def why_slow(self) -> str | None:
        return self.runner.engine.why_slow()

    def _check(self, x: Tensor) -> None:
        if type(x) not in PLAIN_TENSORS:
            raise NotFast(f"An input is a {type(x).__name__}, and no plain tensor")
        if x.device != self._device:
            raise NotFast(f"An input is on {x.device}, and the export runs on {self._device}")
        if x.is_floating_point() and x.dtype not in (self._float_type, self._exported.autocast):
            raise NotFast(f"An input holds {x.dtype}, and the model {self._float_type}")

    def _replaced_by_subclass(self) -> set[str]:
        """Returns the methods of decoding that the user's class defines anew, if it derives from the exported one."""
        replaced: set[str] = set()
        for kind in type(self.module).__mro__:
            if kind.__name__ == self._exported.identity.class_name:
                return replaced
            replaced |= {"generate", *self._steps}.intersection(vars(kind))
        return set()


def _has_other_generate(model: nn.Module) -> bool:
    """Whether the instance has another `generate` than its class, apart from an export's."""
    generate = vars(model).get("generate")
    if hasattr(generate, "wraps_attribute"):
        generate = getattr(generate, "__wrapped__", None)
    if generate is None:
        return False
    generate = without_hook(generate)
    return not (isinstance(generate, MethodType) and generate.__func__ is getattr(type(model), "generate", None))
