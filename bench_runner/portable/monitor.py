"""Says before each call whether the user's module is still the one that its program stands for."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bench_runner.portable.exported_module import ExportedModule, OtherModel, Recognised
from bench_runner.portable.identity import Weight
from bench_runner.portable.output_types import Converter
from bench_runner.portable.training_mode import may_depend_on_mode
from bench_runner.portable.twins import hooks_on, name_of_hook
from bench_runner.portable.watching import LayerWatch, ModelWatch, addresses_of, global_hooks
from bench_runner.status import NotFast

TRAINING = "The model is in training mode, since its eval() was not called"


class _Findings(NamedTuple):
    """What was found when the module was last looked at. It holds until one of the watches says otherwise."""

    model_watch: ModelWatch
    layer_watch: LayerWatch
    weights: Sequence[Tensor]
    convert: Converter
    model_problem: str | None
    layer_problem: str | None


class Monitor:
    """Looks at the module again whenever it has changed. So calls are fast again once a change is undone."""

    def __init__(
        self,
        exported: ExportedModule,
        recognised: Recognised,
        program_weights: Sequence[Tensor],
        takes_training_mode: bool = False,
    ) -> None:
        """With `takes_training_mode`, that mode is no problem in a module that computes the same in it."""
        self._takes_training_mode = takes_training_mode
        self._same_modes: dict[tuple[str, ...], bool] = {}  # by the layers that are in training mode
        self._exported = exported
        self._module = recognised.module
        self._float_type = recognised.float_type
        addresses = addresses_of(self._module.parameters())
        self._shared = [weight for weight in program_weights if addresses_of([weight]) & addresses]
        self._suspect: str | None = None  # the weight that differed last
        self._lock = threading.Lock()
        self._findings = self._watched(recognised.convert, self._placement_problem(recognised))

    def converter(self) -> Converter:
        """Returns what turns the program's output into the module's. Raises NotFast if the two would differ."""
        findings = self._findings
        if findings.layer_watch.has_changed() or findings.model_watch.has_changed():
            findings = self._look_again()
        problem = findings.layer_problem or findings.model_problem
        if problem:
            raise NotFast(problem)
        return findings.convert

    def weights(self) -> Sequence[Tensor]:
        """Returns the module's parameters, as they were at the last look."""
        return self._findings.weights

    def _look_again(self) -> _Findings:
        with self._lock:
            findings = self._findings
            convert = findings.convert
            problem = findings.model_problem
            if findings.model_watch.has_changed() or findings.layer_watch.has_other_attributes():
                try:
                    recognised = self._exported.recognise(self._module, self._suspect)
                except OtherModel as other:
                    problem = f"The model has changed since apply: {other.difference}"
                    self._suspect = other.weight
                else:
                    convert = recognised.convert
                    problem = self._placement_problem(recognised) or self._shared_problem()
            self._findings = self._watched(convert, problem)
            return self._findings

    def _watched(self, convert: Converter, model_problem: str | None) -> _Findings:
        return _Findings(
            model_watch=ModelWatch(self._module, self._exported.identity, self._shared),
            layer_watch=LayerWatch(self._module, self._exported.method),
            weights=list(self._module.parameters()),
            convert=convert,
            model_problem=model_problem,
            layer_problem=self._layer_problem(),
        )

    def _placement_problem(self, recognised: Recognised) -> str | None:
        if recognised.device not in (None, self._exported.device):
            return f"The model is on {recognised.device}, and the export runs on {self._exported.device}"
        if recognised.float_type not in (self._float_type, torch.float32) or recognised.float_type == torch.float64:
            return f"The model has been cast to {recognised.float_type}"
        return None

    def _shared_problem(self) -> str | None:
        """The program may still compute with memory that the module has since left, and that was written to."""
        addresses = addresses_of(self._module.parameters())
        exported = set(self._exported.identity.weights.values())
        for weight in self._shared:
            if weight.data_ptr() not in addresses and Weight.of(weight) not in exported:
                return "The weights that the program shares with the model have changed. Call apply again"
        return None

    def _layer_problem(self) -> str | None:
        identity = self._exported.identity
        if any(name_of_hook(hook) for hooks in global_hooks() for hook in hooks.values()):
            return "A hook on all modules would be skipped"
        in_training = []
        for name, layer in self._module.named_modules():
            if layer.training and name not in identity.training:
                in_training.append(name)
                if not self._takes_training_mode or may_depend_on_mode(layer):
                    return TRAINING if self._module.training else f"The layer {name} is in training mode"
            if name in identity.training and not layer.training:
                return f"The layer {name} was exported in training mode"
            runs_its_hooks = not name and self._exported.method == "forward"
            if not runs_its_hooks and sorted(hooks_on(layer)) != sorted(identity.hooks.get(name, ())):
                return f"The hooks or the forward of {name or 'the model'} are not those that were exported"
        if in_training and not self._is_same_in(tuple(in_training)):
            return TRAINING
        return None

    def _is_same_in(self, in_training: tuple[str, ...]) -> bool:
        """A function outside the layers' classes may read their mode too, which the probe shows."""
        if in_training not in self._same_modes:
            self._same_modes[in_training] = self._exported.is_same_in_its_mode(self._module, self._float_type)
        return self._same_modes[in_training]
