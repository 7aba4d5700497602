"""Finds the methods by which a program may run a module without calling it, and hooks them.

These are `forward`, `generate`, Lightning's steps, and any method that uses one of the module's children.
A hook is a descriptor in the class. It gives torch, and whoever asks the class, the original function, so that
TorchScript, fx and pickling see the class as it was written.
"""

import builtins
import dis
import functools
import inspect
import itertools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from bench_runner.portable.wrapping import hide_frame, uncompiled, wholly_uncompiled

TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_WRAPPERS_FILE = "<hooked method>"
_KNOWN_METHODS = ("forward", "generate", "training_step", "validation_step", "test_step", "predict_step")
_HOUSEKEEPING = re.compile(r"__|_?(on_|load|save|set_|init|reset|configure|from_|update)")
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TRACES_BINDING = torch.__version__ >= "2.10"  # whether dynamo can follow a function's `__get__`
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class ThreadState(Protocol):
    is_inside: bool


# Makes a call, given the module, the method's name, the bound method and the arguments.
Dispatch = Callable[[nn.Module, str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Hook:
    """Stands in a class in place of one of its functions."""

    def __init__(self, owner: type, name: str, state: ThreadState, dispatch: Dispatch) -> None:
        self.owner = weakref.ref(owner)
        self.name = name
        self.function: FunctionType = vars(owner)[name]
        self.was_used = False
        self._state = state
        self._dispatch = dispatch
        self._wrapper: Callable[..., Any] | None = None

    @uncompiled
    def __get__(self, module: object, owner: type | None = None) -> Any:
        if module is None:
            return self.function
        if is_dynamo_compiling() and not _TRACES_BINDING:
            return functools.partial(self.function, module)
        if is_dynamo_compiling() or self._state.is_inside:
            return self.function.__get__(module, owner)
        return MethodType(self._function_for(sys._getframe(1)), module)

    @wholly_uncompiled
    def _function_for(self, asker: FrameType) -> Callable[..., Any]:
        if asker.f_code.co_filename.startswith(TORCH_FOLDER) or _looks_inside_next(asker.f_code, asker.f_lasti):
            return self.function
        if self._wrapper is None:
            self._wrapper = _wrapper_of(self)
        return self._wrapper

    @uncompiled
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.function(module, *args, **kwargs)
        try:
            if self._state.is_inside or not isinstance(module, nn.Module):
                return self.function(module, *args, **kwargs)
            self.was_used = True
            return self._dispatch(module, self.name, MethodType(self.function, module), args, kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that is pickled by value holds the original function."""
        return operator.getitem, ((self.function,), 0)

    def install(self) -> None:
        self._exchange(self.function, self)

    def remove(self) -> None:
        self._exchange(self, self.function)

    def _exchange(self, old: object, new: object) -> None:
        owner = self.owner()
        if owner is not None and vars(owner).get(self.name) is old:
            type.__setattr__(owner, self.name, new)


@functools.lru_cache(maxsize=1024)
def _looks_inside_next(code: CodeType, offset: int) -> bool:
    """Programs read the names of arguments from `module.forward.__code__`, and compare its `__func__`."""
    if not {"__code__", "__func__"} & set(code.co_names):
        return False
    following = (entry for entry in _instructions(code) if entry.offset > offset)
    return next(following).argval in ("__code__", "__func__")


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [entry for entry in dis.get_instructions(code) if entry.opname != "EXTENDED_ARG"]


def _wrapper_of(hook: _Hook) -> Callable[..., Any]:
    """Returns a real function, which dynamo can trace. It pickles without a trace of this file."""

    def hooked_method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return hook(module, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    code = hooked_method.__code__.replace(co_filename=_WRAPPERS_FILE)
    wrapper = uncompiled(FunctionType(code, {"__builtins__": vars(builtins)}, closure=hooked_method.__closure__))
    functools.update_wrapper(wrapper, hook.function)
    vars(wrapper)["__signature__"] = inspect.signature(hook.function)
    return wrapper


def without_hook(method: Any) -> Any:
    """Returns the original of a hooked, bound method, and anything else as it is."""
    code = getattr(method, "__code__", None)
    if isinstance(method, MethodType) and code and code.co_filename == _WRAPPERS_FILE:
        return MethodType(vars(method.__func__)["__wrapped__"], method.__self__)
    return method


class ScriptedForward:
    """Stands for the `forward` of TorchScript modules, which keep their compiled method in the instance."""

    def __init__(self, state: ThreadState, dispatch: Dispatch) -> None:
        self._state = state
        self._dispatch = dispatch

    @wholly_uncompiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            raise AttributeError("forward")  # as torch's own descriptor does
        method = vars(module).get("forward") or module.__getattr__("forward")
        if self._state.is_inside or sys._getframe(1).f_code.co_filename.startswith(TORCH_FOLDER):
            return method
        return _ScriptedCall(method, functools.partial(self._call, module, method))

    def __set__(self, module: nn.Module, method: object) -> None:
        vars(module)["forward"] = method

    @uncompiled
    def _call(self, module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._state.is_inside:
            return method(*args, **kwargs)
        return self._dispatch(module, "forward", method, args, kwargs)


class _ScriptedCall:
    """A TorchScript method, with its `graph` and `code`, whose calls are seen."""

    def __init__(self, method: object, call: Callable[..., Any]) -> None:
        self.__wrapped__ = method
        self._call = call

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)


class MethodHooks:
    """The hooks of all classes.

    A hook costs time in each call of a layer, so `forward` keeps it only in the classes of outermost modules.
    """

    def __init__(self, state: ThreadState, dispatch: Dispatch) -> None:
        self._state = state
        self._dispatch = dispatch
        self._hooks: dict[tuple[type, str], _Hook] = {}
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._hooked_classes: set[type] = set()
        self._known_children: set[tuple[type, str]] = set()
        self._removed: dict[int, _Hook] = {}  # by the id of the code
        self._called: set[int] = set()
        self._is_compiling = False
        self._keeps_layers = False

    def note_module(self, module: nn.Module) -> None:
        """Hooks the well-known methods of a new module."""
        self._modules[id(module)] = module
        kind = type(module)
        if kind in self._hooked_classes:
            return
        self._hooked_classes.add(kind)
        for name in _KNOWN_METHODS:
            if name != "forward" or not self._is_compiling:
                self._install(kind, name)

    def note_child(self, module: nn.Module, child: str) -> None:
        """Hooks the methods that use this child."""
        kind = type(module)
        if (kind, child) in self._known_children or not child.isidentifier():
            return
        self._known_children.add((kind, child))
        for name, function in _programs_methods(kind):
            if name != "forward" and _uses(_code_of(function), child):
                self._install(kind, name)

    def note_call(self, module: nn.Module, caller: FrameType | None) -> None:
        """Notes an outermost call, which tells what is a layer."""
        if caller is not None and id(caller.f_code) in self._removed:
            # A `forward` without its hook has been called directly.
            hook = self._removed.pop(id(caller.f_code))
            hook.was_used = True
            hook.install()
        if id(module) not in self._called and module.__dict__.get("_modules"):
            self._called.add(id(module))
            weakref.finalize(module, self._called.discard, id(module))
            self._unhook_layers()

    def _unhook_layers(self) -> None:
        """Takes the hook from the `forward` of classes whose modules all lie within others."""
        if self._is_compiling or self._keeps_layers:
            return
        modules = [module for module in list(self._modules.values()) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in vars(module)["_modules"].values()}
        outer_classes = {type(module) for module in modules if id(module) not in children}
        self._unhook_forward(but={_definer(kind, "forward") for kind in outer_classes})

    def hook_layers(self) -> None:
        """Restores the layers' hooks for good, since a handler looks inside calls."""
        if self._is_compiling or self._keeps_layers:
            return
        self._keeps_layers = True
        for hook in list(self._removed.values()):
            hook.install()

    def prepare_for_compiling(self) -> None:
        """Takes the unused hooks from `forward` for good, since dynamo compiles again if a class changes."""
        if not self._is_compiling:
            self._is_compiling = True
            self._unhook_forward(but=set())

    def remove_all(self) -> None:
        for hook in list(self._hooks.values()):
            hook.remove()

    def _unhook_forward(self, but: set[type | None]) -> None:
        self._hooked_classes.clear()
        for (owner, name), hook in list(self._hooks.items()):
            if name == "forward" and owner not in but and not hook.was_used:
                hook.remove()
                self._removed[id(_code_of(hook.function))] = hook

    def _install(self, kind: type, name: str) -> None:
        owner = _definer(kind, name)
        if owner is None or owner is nn.Module or issubclass(owner, torch.fx.GraphModule):
            return
        function = vars(owner)[name]
        if not isinstance(function, FunctionType) or not _may_be_one_call(kind, _code_of(function), name):
            return
        hook = self._hooks.get((owner, name))
        if hook is None or hook.function is not function:
            hook = _Hook(owner, name, self._state, self._dispatch)
            self._hooks[owner, name] = hook
        hook.install()


def _definer(kind: type, name: str) -> type | None:
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def _code_of(function: FunctionType) -> CodeType:
    """Returns the code under any decorators."""
    return getattr(inspect.unwrap(function), "__code__", function.__code__)


def _programs_methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Yields the methods that are not torch's own, and whose names do not speak of housekeeping."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch."):
            continue
        for name, function in list(vars(base).items()):
            if isinstance(function, FunctionType) and not _HOUSEKEEPING.match(name) and not hasattr(nn.Module, name):
                yield name, function


def _uses(code: CodeType, child: str) -> bool:
    """Returns whether the code takes the child itself, and not only one of its attributes."""
    if child not in code.co_names:
        return False
    for instruction, following in itertools.pairwise(_instructions(code)):
        is_child = instruction.opname in _LOADS_ATTRIBUTE and instruction.argval == child
        if is_child and (following.opname not in _LOADS_ATTRIBUTE or following.argval == "forward"):
            return True
    return False


def _may_be_one_call(kind: type, code: CodeType, name: str) -> bool:
    """A method that yields, or that trains, holds a loop around the calls that matter."""
    if code.co_flags & _SUSPENDING:
        return False
    if name == "forward":
        return True
    called = [function for method, function in _programs_methods(kind) if method in code.co_names]
    names = set(code.co_names).union(*(_code_of(function).co_names for function in called))
    return not names & {"backward", "manual_backward"}
