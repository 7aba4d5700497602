"""Applies exports to a running script's modules, each at its first call."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from bench_runner.portable import applied
from bench_runner.portable.outermost import Handler, ModuleCall, inner_calls, intercept, is_inside_call
from bench_runner.portable.script_report import CountsFile, Summary, Usage, tell

_WARM_UP_CALLS = 2  # that a script may make at other sizes than its real ones


class Refusal(NamedTuple):
    """Why an export was not applied to a module."""

    reason: str  # a clause
    weight: str | None = None  # that differs
    is_unrelated: bool = False  # The module shares only one of torch's own classes with the exported one.


class Script(Protocol):
    """What an export needs of the run."""

    has_optimizer: bool  # whether the script has made one, and so trains something

    def make_call(self, call: ModuleCall) -> Any: ...


class Applier(Protocol):
    """One export. Each has its own copy of this package."""

    def apply_to(self, module: nn.Module, suspect: str | None) -> Refusal | None: ...

    def usage(self) -> Usage: ...

    def after_fork(self) -> None: ...


@dataclass
class _Candidate:
    """A module of an exported class, to which no export has been applied yet."""

    module: "weakref.ref[nn.Module]"
    suspect: str | None = None  # the weight that differed
    marks: object = None  # of that weight, at the time


class ScriptRun:
    """The exports of one of the script's processes. It is `sys._export_run`."""

    def __init__(self, codes: Mapping[str, Mapping[str, Any]], counts_folder: str, first_pid: int | None) -> None:
        """`codes` are the names in each export's model.py, by its folder. The process `first_pid` reports."""
        self._codes = codes
        self._class_names = {name for code in codes.values() for name in code["_CLASSES"]}
        self._appliers: dict[str, Applier] = {}
        self._left_alone: dict[str, dict[str, str]] = {folder: {} for folder in codes}  # the reason, by the class
        self._waiting: dict[int, list[_Candidate]] = {}  # within each outermost module so far, by its id
        self._called: dict[int, weakref.ref[nn.Module]] = {}
        self._settled: dict[int, weakref.ref[nn.Module]] = {}  # that have an export, or never will
        self.has_optimizer = False
        self._watcher: Handler = _proceed
        self._lock = threading.RLock()
        self._counts_folder = counts_folder
        self._counts_file = None
        if os.getpid() != first_pid:
            self._counts_file = CountsFile(counts_folder)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        _after_each_optimizer(self._note_optimizer)
        nn.modules.module.register_module_module_registration_hook(self._note_submodule)
        intercept(self._handle)

    def summary(self) -> Summary:
        """Returns what this process has made of each export, also in modules that are gone."""
        summary = {}
        for folder, reasons in self._left_alone.items():
            usage = Usage(fast=0, original=0, reasons={}, left_alone=[], apply_s=0.0)
            if folder in self._appliers:
                usage = self._appliers[folder].usage()
            usage["left_alone"] = list(reasons.values())
            summary[folder] = usage
        return summary

    def watch(self, handle: Handler) -> Callable[[], None]:
        """Has `handle` make each outermost call, and each call of an export. Returns the function that undoes this.

        Another copy of this package could not, since a method takes one hook, and a call of an export passes none.
        """
        self._watcher = handle
        undo = intercept(handle)

        def unwatch() -> None:
            self._watcher = _proceed
            undo()

        return unwatch

    def make_call(self, call: ModuleCall) -> Any:
        """Makes a call of a module that has an export. The modules that its program runs are not the script's."""
        try:
            if is_inside_call():
                return self._watcher(call)
            with inner_calls():
                return self._watcher(call)
        finally:
            if self._counts_file:
                with self._lock:
                    self._counts_file.write(self.summary())

    def _handle(self, call: ModuleCall) -> Any:
        module = _uncompiled(call.module)
        waiting = self._waiting.get(id(module))
        if (waiting is None or waiting) and not _is_followed():
            self._examine(module)
        if call.is_direct:  # The first such call, or one of a method that the script has kept, would miss the export.
            export = _export_on(call.module, call.method)
            if export and not _is_of_base_class(call):
                return export(*call.args, **call.kwargs)
        elif (module is not call.module or module._compiled_call_impl) and self._replaces_compiled_code(module):
            return module._call_impl(*call.args, **call.kwargs)
        if call.method != "forward" and call.look_inside:
            return call.look_inside()
        return call.proceed()

    def _replaces_compiled_code(self, module: nn.Module) -> bool:
        """Whether a module that the script compiles has an export, which takes most of its calls."""
        export = _export_on(module, "forward")
        if export is None or self._is_training(module):
            return False
        calls = export.counts.so_far()
        return calls["original"] <= calls["fast"] + _WARM_UP_CALLS

    def _is_training(self, module: nn.Module) -> bool:
        return module.training and self.has_optimizer and torch.is_grad_enabled()

    def _examine(self, outermost: nn.Module) -> None:
        """Applies the exports to what they fit in a module that is about to run. Other threads wait meanwhile."""
        key = id(outermost)
        with self._lock:
            try:
                waiting = self._waiting.get(key)
                if waiting is None:
                    self._called[key] = weakref.ref(outermost, lambda _: self._forget(key))
                    waiting = [_Candidate(weakref.ref(module)) for module in self._candidates_in(outermost, set())]
                self._waiting[key] = [candidate for candidate in waiting if not self._settle(candidate)]
            except Exception as error:
                self._waiting[key] = []
                tell(f"{type(outermost).__name__} is left alone, since examining it raised {error!r}.")
            if self._counts_file and any(self._left_alone.values()):
                self._counts_file.write(self.summary())

    def _forget(self, key: int) -> None:
        self._waiting.pop(key, None)
        self._called.pop(key, None)

    def _candidates_in(self, module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
        """Yields the modules of an exported class, the outer ones first."""
        seen.add(id(module))
        if id(module) in applied.TWINS:
            return
        obstacle = _obstacle_in(module, is_outermost=len(seen) == 1)
        if obstacle:
            for inner in module.modules():
                for folder in self._folders_for(inner):
                    self._leave_alone(folder, inner, obstacle)
            return
        if self._folders_for(module):
            yield module
        for child in module.children():
            if id(child) not in seen:
                yield from self._candidates_in(child, seen)

    def _folders_for(self, module: nn.Module) -> list[str]:
        names = {kind.__name__ for kind in type(module).__mro__}
        if names.isdisjoint(self._class_names):
            return []
        return [folder for folder, code in self._codes.items() if names.intersection(code["_CLASSES"])]

    def _settle(self, candidate: _Candidate) -> bool:
        """Tries each export on a module, unless it is as it was at the last try. Returns whether that is final."""
        module = candidate.module()
        if module is None or id(module) in self._settled:
            return True
        if self._is_training(module):
            for folder in self._folders_for(module):
                self._left_alone[folder].setdefault("", f"the script only trains its {type(module).__name__}")
            return False
        if candidate.suspect and _marks_of(module, candidate.suspect) == candidate.marks:
            return False
        refusals = {}
        for folder in self._folders_for(module):
            self._left_alone[folder].pop("", None)
            if folder not in self._appliers:
                self._appliers[folder] = self._codes[folder]["_script_applier"](self)
            refusal = self._appliers[folder].apply_to(module, candidate.suspect)
            if refusal is None:
                self._note_settled(module)
                return True
            refusals[folder] = refusal
        for folder, refusal in refusals.items():
            if not refusal.is_unrelated:
                self._leave_alone(folder, module, refusal.reason)
        candidate.suspect = next((refusal.weight for refusal in refusals.values() if refusal.weight), None)
        if candidate.suspect is None:
            self._note_settled(module)
            return True
        candidate.marks = _marks_of(module, candidate.suspect)
        return False

    def _note_settled(self, module: nn.Module) -> None:
        key = id(module)
        self._settled[key] = weakref.ref(module, lambda _: self._settled.pop(key, None))

    def _leave_alone(self, folder: str, module: nn.Module, reason: str) -> None:
        name = type(module).__name__
        if not any(name in reasons for reasons in self._left_alone.values()):
            tell(f"{name} is left alone, since {reason}.")
        self._left_alone[folder].setdefault(name, reason)

    def _note_optimizer(self) -> None:
        self.has_optimizer = True

    def _note_submodule(self, _parent: nn.Module, _name: str, submodule: nn.Module | None) -> None:
        """A module that has been called may get the exported one later."""
        if self._waiting and isinstance(submodule, nn.Module) and any(map(self._folders_for, submodule.modules())):
            self._waiting.clear()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._counts_file = CountsFile(self._counts_folder)
        for applier in self._appliers.values():
            applier.after_fork()


def _proceed(call: ModuleCall) -> Any:
    return call.proceed()


def _is_followed() -> bool:
    """Whether a FLOP counter or vmap follows the operators, which must not see those of the probe."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def _export_on(module: nn.Module, method: str) -> applied.Applied | None:
    """Returns the export that has taken the place of the class's own method."""
    export: applied.Applied | None = vars(module).get(method)
    if export is None or export not in applied.ALL or export.wraps_attribute:
        return None
    return export


def _is_of_base_class(call: ModuleCall) -> bool:
    """Whether a direct call is one of `super()`, for which the export does not stand."""
    return getattr(call.function, "__func__", None) is not getattr(type(call.module), call.method, None)


def _uncompiled(module: nn.Module) -> nn.Module:
    """Returns the module that torch.compile was given, unless what it returned has hooks of its own."""
    if type(module).__name__ != "OptimizedModule" or module._forward_hooks or module._forward_pre_hooks:
        return module
    return module.get_submodule("_orig_mod")


def _obstacle_in(module: nn.Module, is_outermost: bool) -> str | None:
    """Returns why no export can serve the modules within this one."""
    if type(module).__name__ == "OptimizedModule" or (module._compiled_call_impl and not is_outermost):
        return "the script compiles it"
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        return "DataParallel copies it to several GPUs"
    return None


def _marks_of(module: nn.Module, name: str) -> object:
    """Returns what shows that a weight has been written to or replaced."""
    try:
        weight = attrgetter(name)(module).detach()
        version = None if weight.is_inference() else weight._version
        # A write through `.data` leaves the version as it is. Reading from a GPU would make the script wait.
        first_values = repr(weight.reshape(-1)[:4].tolist()) if weight.is_cpu else None
        return weight.data_ptr(), version, first_values
    except (AttributeError, RuntimeError, ValueError):  # as for a packed or a lazy weight
        return None


def _after_each_optimizer(note: Callable[[], None]) -> None:
    add_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_group)
    def add_and_note(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        note()
        add_group(optimizer, param_group)

    setattr(torch.optim.Optimizer, "add_param_group", add_and_note)  # noqa: B010
