"""What the recorder knows of one module, and of each form of its calls."""

import shutil
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench_runner.portable.arguments import tensors_within
from bench_runner.scripts.place import Place
from bench_runner.scripts.recording.candidate import CALLS, OPTIONS, Candidate, ScriptSetting
from bench_runner.scripts.recording.inside.generate_calls import Options
from bench_runner.scripts.recording.inside.loaders import BatchUse, LoaderWatch
from bench_runner.scripts.recording.inside.pool import CallPool
from bench_runner.scripts.recording.inside.saving import save_options
from bench_runner.scripts.recording.inside.training_watch import sum_of

_MOST_WARM_UP_CALLS = 2


@dataclass(kw_only=True)
class Form:
    """The calls that differ only in their tensors' sizes and values, and the module as it was at the first.

    Calls of `generate` may also differ in their options.
    """

    folder: Path
    setting: ScriptSetting
    read_names: list[str] | None = None
    has_unseeded_weights: bool = False
    weight_sums: list[str] = field(default_factory=list)
    pool: CallPool = field(default_factory=CallPool)
    options: dict[str, Options] = field(default_factory=dict)  # by the call's digest
    silenced: set[str] = field(default_factory=set)  # the arguments that only listen
    batch_use: BatchUse = field(default_factory=BatchUse)
    time_s: float = 0.0
    has_backward: bool = False
    has_changed: bool = False

    @property
    def calls(self) -> int:
        return len(self.pool.calls.seen)

    def add(self, tensors: list[torch.Tensor], options: Options | None) -> None:
        if options is None:
            self.pool.add(tensors)
        else:
            self.options.setdefault(self.pool.add(tensors, options.digest), options)

    def save_options(self, digests: Iterable[str]) -> None:
        """Saves the options of these calls. Equal ones are saved once."""
        options = {digest: self.options[digest] for digest in digests}
        distinct = {each.key: each for each in options.values()}
        values = {key: each.values() for key, each in distinct.items()}
        save_options({digest: values[each.key] for digest, each in options.items()}, self.folder / OPTIONS)

    def watch_for_backward(self, output: Any) -> None:
        if self.has_backward:
            return
        for tensor in tensors_within(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._note_backward)

    def _note_backward(self, gradient: torch.Tensor) -> None:
        self.has_backward = True

    def compare_weights(self, module: nn.Module) -> None:
        """Notes whether the weights are still those of the first comparison. An update of `.data` leaves no sign."""
        if self.has_changed:
            return
        weights = [weight.detach() for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        sums = [sum_of(weight) for weight in weights if weight.is_floating_point() and not weight.is_meta]
        self.has_changed = bool(self.weight_sums) and sums != self.weight_sums
        self.weight_sums = sums


class Track:
    """One method of one module."""

    def __init__(self, module: nn.Module, method: str, within: str | None, generates: bool) -> None:
        self.module = weakref.ref(module)  # The script may free it to make room for another.
        self.class_name = _class_name_of(module)
        self.method = method
        self.within = within
        self.generates = generates  # whether it is a `generate` that is recorded as a whole
        self.places: Counter[Place] = Counter()
        self.calls = 0  # that have ended
        self.time_s = 0.0
        self.forms: dict[Hashable, Form] = {}
        self.obstacle: str | None = None
        self.is_looked_into = False
        self.optimizer: dict[str, str] = {}
        self._has_started_anew = False

    def forget_warm_up(self, key: Hashable, module: nn.Module) -> None:
        """Drops a form whose first calls came before the weights were loaded, as those of a summary do."""
        form = self.forms.get(key)
        if form is None or self._has_started_anew or not 0 < form.calls <= _MOST_WARM_UP_CALLS:
            return
        form.compare_weights(module)
        if form.has_changed and not any(form.has_backward for form in self.forms.values()):
            self._has_started_anew = True
            shutil.rmtree(self.forms.pop(key).folder)

    def refuse(self, obstacle: str) -> None:
        """Records no more of it, and drops what there is."""
        self.obstacle = obstacle
        for form in self.forms.values():
            shutil.rmtree(form.folder, ignore_errors=True)
        self.forms = {}

    def give_way(self, obstacle: str) -> None:
        """Has the modules within it recorded in its place."""
        self.refuse(obstacle)
        self.is_looked_into = True

    def report(self, was_stopped: bool, loaders: LoaderWatch | None) -> Candidate:
        """Saves the calls of the form that does the most work. Training goes before a validation's calls."""
        [(place, _)] = self.places.most_common(1)
        candidate = Candidate(
            class_name=self.class_name,
            method=self.method,
            within=self.within,
            generates=self.generates,
            place=place,
            calls=self.calls,
            time_s=self.time_s,
        )
        forms = [form for form in self.forms.values() if form.calls]
        if not forms:
            obstacle = self.obstacle or "finished no call while it was recorded. Raise --seconds"
            return replace(candidate, obstacle=obstacle, was_looked_into=self.is_looked_into)
        form = max(forms, key=lambda form: (form.has_backward, form.pool.work))
        module = self.module()
        if module is not None:
            form.compare_weights(module)
        calls = form.pool.standing_for_run(form.has_backward, was_stopped)
        torch.save(calls, form.folder / CALLS)
        if self.generates:
            try:
                form.save_options([calls.seen[0].digest, *calls.kept])
            except Exception as error:  # An object may refuse in any way.
                return replace(candidate, obstacle=f"is given options that cannot be pickled ({error})")
        return replace(
            candidate,
            calls=form.calls,
            time_s=form.time_s,
            other_calls=max(0, self.calls - form.calls),
            folder=str(form.folder),
            setting=form.setting,
            read_names=form.read_names,
            has_backward=form.has_backward,
            has_changed=form.has_changed,
            has_unseeded_weights=form.has_unseeded_weights,
            silenced=sorted(form.silenced),
            optimizer=self.optimizer,
            loader=form.batch_use.loader(loaders) if loaders else None,
        )


def _class_name_of(module: nn.Module) -> str:
    """Returns the name of the class that the module's author wrote."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name)
    return type(module).__name__.removeprefix("Parametrized")
