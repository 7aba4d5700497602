"""Intercepts the calls that a program makes to its outermost modules.

A call is `module(x)`, `module.forward(x)`, or another method that is given tensors and runs the module's children,
such as `generate`. A method that is given no tensor, such as sentence-transformers' `encode`, drives the module as a
script would, so the calls within it are the outermost ones.

Nothing is intercepted while torch traces, exports or compiles, in compiled code, or in a backward pass.
"""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import _symbolic_trace
from torch.nn.modules import module as _torchs

from bench_runner.portable.module_methods import TORCH_FOLDER, MethodHooks, ScriptedForward, without_hook
from bench_runner.portable.wrapping import hide_frame, is_within_compiled_code, replace, uncompiled, wholly_uncompiled

# What `Module._call_impl` looks at before it calls `forward` directly, in the releases that we know
_CHECKS = (
    "torch", "_C", "_get_tracing_state", "_slow_forward", "forward",
    "_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks",
    "_global_backward_pre_hooks", "_global_backward_hooks", "_global_forward_hooks", "_global_forward_pre_hooks",
    "set",
)  # fmt: skip


@dataclass(slots=True)
class ModuleCall:
    """A call of a module from outside any other module."""

    module: nn.Module
    method: str  # `forward` also for `module(x)`, and else such as `generate`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    proceed: Callable[[], Any]  # makes the call, and returns its result
    # Does the same, but hands the outermost calls within it to the handler too
    look_inside: Callable[[], Any] | None = None
    is_direct: bool = False  # The program called the class's method, and not the module.
    function: Callable[..., Any] | None = None  # the bound method that it called, which may be a base class's


Handler = Callable[[ModuleCall], Any]
_Call = tuple[nn.Module, str, tuple[Any, ...], dict[str, Any], Callable[..., Any], bool]
# Is given a function as it was written and as torch.compile returns it, and returns what the program gets
CompiledWrapper = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]


class _ThreadState(threading.local):
    is_inside = False
    handlers: tuple[Handler, ...] | None = None  # those that look inside the present call; None outside any


_state = _ThreadState()
_handlers: list[Handler] = []
_compiled_wrappers: list[CompiledWrapper] = []
_patches = ExitStack()
_method_hooks: MethodHooks | None = None


def intercept(handle: Handler, wrap_compiled: CompiledWrapper | None = None) -> Callable[[], None]:
    """Has `handle` make each outermost call, in every thread. Returns the function that undoes this.

    Calls that `handle` itself makes count as inner ones. Of several handlers, the first one is the outermost.
    Methods are seen on the modules that are made or loaded from now on.
    """
    if not _handlers:
        _patch_torch()
    _handlers.append(handle)
    if wrap_compiled:
        _compiled_wrappers.append(wrap_compiled)

    def undo() -> None:
        _handlers.remove(handle)
        if wrap_compiled:
            _compiled_wrappers.remove(wrap_compiled)
        if not _handlers:
            _patches.close()

    return undo


def is_inside_call() -> bool:
    return _state.is_inside


def inner_calls() -> AbstractContextManager[None]:
    """Returns a context that keeps this thread's calls from every handler."""
    return _being(inside=True)


def outer_calls() -> AbstractContextManager[None]:
    """Returns a context in which the calls that a handler makes are outermost ones again."""
    return _being(inside=False)


@contextmanager
def _being(inside: bool) -> Iterator[None]:
    was_inside = _state.is_inside
    _state.is_inside = inside
    try:
        yield
    finally:
        _state.is_inside = was_inside


def tensors_in(values: Iterable[object], depth: int = 4) -> list[torch.Tensor]:
    """Returns the tensors among these, and in the first 16 items of each list, tuple or mapping within."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif value is not None and depth:
            if isinstance(value, (list, tuple)):
                tensors += tensors_in(value[:16], depth - 1)
            elif isinstance(value, (dict, Mapping)) and value:
                tensors += tensors_in(itertools.islice(value.values(), 16), depth - 1)
    return tensors


@uncompiled
def _dispatch(
    module: nn.Module,
    method: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: FrameType | None = None,
) -> Any:
    """Makes a call that lies within no other. `caller` is None if it did not go through `module(x)`."""
    listening = _state.handlers
    try:
        if is_within_compiled_code() or not _is_programs_call(module, method, args, kwargs):
            return function(*args, **kwargs)
        _state.is_inside = True
        if _method_hooks is not None:
            _method_hooks.note_call(module, caller)
        call = (module, method, args, kwargs, function, caller is None)
        return _hand_on(call, listening or tuple(_handlers), ())
    except BaseException as error:
        hide_frame(error)
        error.__traceback__ = _after_handlers(error.__traceback__)
        raise
    finally:
        _state.is_inside = False
        _state.handlers = listening


def _hand_on(call: _Call, handlers: tuple[Handler, ...], looking_inside: tuple[Handler, ...]) -> Any:
    """Has the first handler make the call through the others. With none left, it makes the call."""
    module, method, args, kwargs, function, is_direct = call
    if handlers:
        proceed = functools.partial(_hand_on, call, handlers[1:], looking_inside)
        look_inside = functools.partial(_hand_on, call, handlers[1:], (*looking_inside, handlers[0]))
        return handlers[0](ModuleCall(module, method, args, kwargs, proceed, look_inside, is_direct, function))
    if not looking_inside:
        return function(*args, **kwargs)
    if _method_hooks is not None:
        _method_hooks.hook_layers()
    was_inside = _state.is_inside
    _state.is_inside = False
    _state.handlers = looking_inside
    try:
        return function(*args, **kwargs)
    finally:
        _state.is_inside = was_inside


@wholly_uncompiled
def _after_handlers(traceback: TracebackType | None) -> TracebackType | None:
    """Returns the module's own part of a traceback, or all of it if a handler has raised the error."""
    entry = traceback
    while entry is not None:
        frame = entry.tb_frame
        if frame.f_code is _hand_on.__code__ and not frame.f_locals["handlers"]:
            return entry.tb_next
        entry = entry.tb_next
    return traceback


def _is_programs_call(module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not _handlers or torch._C._get_tracing_state() or torch.compiler.is_compiling():
        return False
    is_recomputed = torch._C._current_graph_task_id() != -1
    if is_recomputed or _symbolic_trace._is_fx_tracing_flag:
        return False
    if "_is_replica" in module.__dict__:  # DataParallel calls its replicas from other threads.
        return False
    return method == "forward" or bool(tensors_in((args, kwargs)))


def _patch_torch() -> None:
    global _method_hooks
    hooks = MethodHooks(_state, _dispatch)
    _method_hooks = hooks
    _patches.callback(hooks.remove_all)
    for kind in (torch.jit._script.RecursiveScriptModule, torch.jit._trace.TopLevelTracedModule):
        replace(_patches, kind, "forward", ScriptedForward(_state, _dispatch))
    _patch_call()
    _patch_construction(hooks)
    _patch_compile(hooks)


def _patch_call() -> None:
    original = nn.Module.__call__
    call_impl = nn.Module._call_impl
    tracing_state = torch._C._get_tracing_state
    names = call_impl.__code__.co_names
    may_skip_frames = original is nn.Module._wrapped_call_impl and names[: len(_CHECKS)] == _CHECKS

    @uncompiled
    @functools.wraps(original)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        try:
            if not _state.is_inside:
                return _dispatch(self, "forward", original.__get__(self), args, kwargs, sys._getframe(1))
            if not may_skip_frames or self._compiled_call_impl is not None:
                return original(self, *args, **kwargs)
            # Doing torch's own check here saves a frame, which pays for ours. A model of small layers would notice.
            if (
                self._backward_hooks
                or self._backward_pre_hooks
                or self._forward_hooks
                or self._forward_pre_hooks
                or _torchs._global_backward_pre_hooks
                or _torchs._global_backward_hooks
                or _torchs._global_forward_hooks
                or _torchs._global_forward_pre_hooks
                or type(self)._call_impl is not call_impl
                or tracing_state()
            ):
                return self._call_impl(*args, **kwargs)
            return self.forward(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    replace(_patches, nn.Module, "__call__", call)


def _patch_construction(hooks: MethodHooks) -> None:
    original_init = nn.Module.__init__
    original_setstate: Callable[..., None] = nn.Module.__setstate__

    @wholly_uncompiled
    def note(module: nn.Module, *children: str) -> None:
        if hooks is not _method_hooks or not _handlers or _state.is_inside:
            return
        with suppress(Exception):  # A class that refuses hooks is still seen through `module(x)`.
            hooks.note_module(module)
            for child in children:
                hooks.note_child(module, child)

    @uncompiled
    @functools.wraps(original_init)
    def init(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        if not is_dynamo_compiling():
            note(self)

    @uncompiled
    @functools.wraps(original_setstate)
    def setstate(self: nn.Module, state: dict[str, Any]) -> None:
        original_setstate(self, state)
        if not is_dynamo_compiling():
            note(self, *vars(self).get("_modules", {}).keys())

    @uncompiled
    def on_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if not is_dynamo_compiling():
            note(module, name)

    replace(_patches, nn.Module, "__init__", init)
    replace(_patches, nn.Module, "__setstate__", setstate)
    _patches.callback(_torchs.register_module_module_registration_hook(on_child).remove)


def _patch_compile(hooks: MethodHooks) -> None:
    original: Callable[..., Any] = torch.compile

    @uncompiled
    @functools.wraps(original)
    def compile_(model: Any = None, **options: Any) -> Any:
        if is_dynamo_compiling():
            return original(model, **options)
        if model is None:
            return functools.partial(compile_, **options)
        model = without_hook(model)
        is_torchs_own = sys._getframe(1).f_code.co_filename.startswith(TORCH_FOLDER)
        if is_torchs_own or isinstance(model, nn.Module | type):
            hooks.prepare_for_compiling()
            return original(model, **options)
        compiled = original(model, **options)
        if compiled is model:
            return model
        for wrap in _compiled_wrappers:
            compiled = wrap(model, compiled)
        return _preparing(compiled, hooks)

    replace(_patches, torch, "compile", compile_)


def _preparing(compiled: Callable[..., Any], hooks: MethodHooks) -> Callable[..., Any]:
    """Libraries compile functions that never run, so the hooks stay until the first call."""

    @wholly_uncompiled
    def prepare() -> None:
        hooks.prepare_for_compiling()

    @uncompiled
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            prepare()
        return compiled(*args, **kwargs)

    return call
