"""Traces one step of a script, with a mark around each call of a layer."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._C._autograd import _get_sequence_nr
from torch._C._profiler import _RecordFunctionFast
from torch.compiler import is_dynamo_compiling

from bench_runner.portable.wrapping import hide_frame, is_within_compiled_code, replace, uncompiled
from bench_runner.profiling.inside.cuda_events import is_capturing
from bench_runner.profiling.layers import compiled, tracing
from bench_runner.profiling.layers.costs import OUTSIDE
from bench_runner.profiling.layers.limit import TraceLimit
from bench_runner.profiling.layers.main_thread import MainThreadCall
from bench_runner.profiling.layers.work import PackedWeight, packed_weight

# The names of our marks in a trace
LAYER_MARK = "layer "
BACKWARD_MARK = "backward pass"
CUT_MARK = "cut short"

_MOST_CALLS = 5000  # of layers
_MOST_CALLS_BEFORE_ANOTHER_PASS = 1500  # as with accumulation or LBFGS
_LONGEST_KERNEL_S = 5.0  # or backward pass, that a forced stop waits for


@dataclass(eq=False)
class TracedLayer:
    module: str
    name: str
    kind: str
    mark: str
    is_compiled: bool = False
    weight: PackedWeight | None = None
    calls: int = 0
    marks: int = 0  # of layers that this one's code has called
    unseen_s: float = 0.0  # after the trace was cut short


Boundary = tuple[int, TracedLayer | None]  # Autograd's nodes from this number on were made by this layer.


class Inspection:
    """Only the outermost calls and the backward passes are recorded, and not the loader or the optimizer.

    Layers are marked by wrapping the call of `nn.Module`, since a hook would take a transformer off its fused path.
    """

    def __init__(self) -> None:
        self.outside = TracedLayer(OUTSIDE, name="", kind="", mark=BACKWARD_MARK)
        self.layers = {BACKWARD_MARK: self.outside}  # by their marks
        self.trace: Any = None  # once it has been stopped
        self.boundaries: list[Boundary] = []
        self.recomputed_boundaries: list[Boundary] = []  # within backward passes, as in checkpointing
        self.fp32_types: dict[tuple[str, str], str] = {}
        self.is_cut = False
        self.with_cuda = torch.cuda.is_initialized()
        self.is_distributed = _world_size() > 1
        self._thread = threading.current_thread()
        self._is_tracing = False
        self._trees: dict[str, dict[int, TracedLayer]] = {}  # by the outermost module's name, and a layer's id
        self._visible: dict[int, TracedLayer] = {}
        self._open: dict[int, list[tuple[TracedLayer, Any]]] = defaultdict(list)  # each thread's marks
        self._is_recording = False
        self._is_in_backward = False
        self._is_closed = False
        self._is_training = False
        self._has_traced_backward = False
        self._since_s = 0.0
        self._patches = ExitStack()
        self._marking: ExitStack | None = None
        self._limit: TraceLimit | None = None
        self._last_kernel: Any = None

    def prepare_call(self, module: nn.Module, name: str, as_one_layer: bool) -> TracedLayer | None:
        """Returns the layer of an outermost call, or None if the call is not to be traced."""
        if self._is_closed or not self.is_between_calls():
            return None
        if name not in self._trees:
            self._trees[name] = self._note_layers(module, name, as_one_layer)
        self._visible = self._trees[name]
        self._is_training = torch.is_grad_enabled() and getattr(module, "training", False)
        if not self._is_tracing:
            self._start()
        return self._visible.get(id(module))

    def call(self, layer: TracedLayer, proceed: Callable[[], Any]) -> Any:
        """Makes the outermost call that was just prepared."""
        self._set_marking(True)
        self._set_recording(True)
        try:
            return self._run_marked(layer, proceed)
        finally:
            self._end_recording()

    def is_this_threads(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self) -> None:
        """Undoes the patches, and records no more. The trace goes on until `stop`, for the kernels that are queued."""
        self._is_closed = True
        self._set_marking(False)
        self._patches.close()
        if self.is_this_threads():
            self._close_marks()
            self._set_recording(False)

    def is_between_calls(self) -> bool:
        return self.is_this_threads() and not self._open[threading.get_ident()]

    def has_queued_kernels(self) -> bool:
        """Returns whether a GPU is still at the closed step, without waiting for it."""
        if not (self.with_cuda and self._is_tracing and self.is_this_threads()):
            return False
        if is_capturing():
            return True
        if self._last_kernel is None:
            self._last_kernel = torch.cuda.current_stream().record_event()
        return not self._last_kernel.query()

    def wait_for_kernels(self) -> None:
        if self.has_queued_kernels() and self._last_kernel is not None:
            self._last_kernel.synchronize()

    def stop(self) -> bool:
        """Ends a closed trace. Returns False if that is not possible, since it belongs to another living thread."""
        if self._is_tracing and not self.is_this_threads():
            tracing.skip_exit_handlers()
            return not self._thread.is_alive()
        if self._is_tracing:
            self._is_tracing = False
            self.trace = tracing.stop_trace()
        return True

    def interrupt(self) -> None:
        """Has the main thread end its trace in mid-call, after the script was stopped by force."""

        def end() -> None:
            self.close()
            self.stop()

        main = threading.main_thread()
        if self._thread is main and not self.is_this_threads() and self._open[main.ident or 0]:
            MainThreadCall(end).wait(_LONGEST_KERNEL_S)

    def _start(self) -> None:
        self.fp32_types = tracing.fp32_types()
        tracing.start_trace(self.with_cuda)
        self._is_tracing = True
        self._limit = TraceLimit(self._is_recording_forward, self._awaits_backward, on_reached=self._cut)
        self._patches.callback(self._limit.close)
        if hasattr(torch.autograd, "_engine_run_backward"):
            replace(self._patches, torch.autograd, "_engine_run_backward", self._marked_backward())

    def _note_layers(self, root: nn.Module, root_name: str, as_one_layer: bool) -> dict[int, TracedLayer]:
        """A shared layer has the first of its names."""
        modules = [("", root)] if as_one_layer else root.named_modules()
        tree = {}
        for name, module in modules:
            mark = f"{LAYER_MARK}{len(self.layers)}"
            is_compiled = as_one_layer or compiled.is_compiled(module)
            layer = TracedLayer(root_name, name, _kind_of(module), mark, is_compiled, packed_weight(module))
            self.layers[mark] = layer
            tree[id(module)] = layer
        return tree

    def _set_recording(self, is_on: bool) -> None:
        if self._is_tracing:
            self._is_recording = is_on and not self.is_cut and not self._is_closed
            tracing.set_recording(self._is_recording)

    def _is_recording_forward(self) -> bool:
        return self._is_recording and not self._is_in_backward

    def _awaits_backward(self) -> bool:
        return self._is_training and not self._has_traced_backward

    def _end_recording(self) -> None:
        self._set_recording(False)
        if compiled.may_compile():
            self._set_marking(False)

    def _set_marking(self, is_on: bool) -> None:
        """Compiled code must not see the wrapper, or it would be compiled again."""
        if is_on and self._marking is None and not self._is_closed:
            self._marking = ExitStack()
            # After `module.compile()`, only `__call__` comes before the compiled code. It is slower to replace.
            method = "__call__" if compiled.may_compile() else "_call_impl"
            replace(self._marking, nn.Module, method, self._marked_call(getattr(nn.Module, method)))
        elif not is_on and self._marking is not None:
            self._marking.close()
            self._marking = None

    def _marked_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            try:
                layer = self._layer_to_mark(module)
                if layer is None:
                    return original(module, *args, **kwargs)
                return self._run_marked(layer, functools.partial(original, module, *args, **kwargs))
            except BaseException as error:
                hide_frame(error)
                raise

        return call

    @uncompiled
    def _layer_to_mark(self, module: nn.Module) -> TracedLayer | None:
        """A module that is no part of the model, such as one that `forward` makes, counts as its caller's code."""
        if self._is_closed or not tracing.is_traced() or is_within_compiled_code():
            return None
        marks = self._open[threading.get_ident()]
        if not marks and not self._is_in_backward:
            return None
        layer = self._visible.get(id(module))
        if marks and marks[-1][0] is layer:  # `generate` calls its own module.
            return None
        return layer

    def _run_marked(self, layer: TracedLayer, proceed: Callable[[], Any]) -> Any:
        was_recording = self._is_recording
        self.enter(layer)
        if layer.is_compiled:
            self._set_marking(False)
            self._set_recording(False)
        try:
            return proceed()
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if layer.is_compiled:
                self._set_marking(True)
                self._set_recording(was_recording)
            self.leave()

    def _marked_backward(self) -> Callable[..., Any]:
        original = vars(torch.autograd)["_engine_run_backward"]

        @uncompiled
        @functools.wraps(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            try:
                if is_within_compiled_code() or not self._traces_backward():
                    return original(*args, **kwargs)
                with self._in_backward():
                    return original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        return run_backward

    def _traces_backward(self) -> bool:
        """A pass within a pass, as in reentrant checkpointing, is traced already."""
        return self.is_this_threads() and not (self._is_closed or self.is_cut or self._is_in_backward)

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        """Layers are marked here too, since checkpointing calls them again."""
        visible = self._visible
        was_recording = self._is_recording
        was_marking = self._marking is not None
        self._visible = {key: layer for tree in self._trees.values() for key, layer in tree.items()}
        self._is_in_backward = True
        self._has_traced_backward = True
        self._set_marking(not any(layer.is_compiled for layer in self._visible.values()))
        self._set_recording(True)
        self.enter(self.outside)
        try:
            yield
        finally:
            self.leave()
            self._set_recording(was_recording)
            self._set_marking(was_marking)
            self._is_in_backward = False
            self._visible = visible

    def enter(self, layer: TracedLayer) -> None:
        marks = self._open[threading.get_ident()]
        if self._is_full(is_outermost=not marks):
            self._cut()
        caller = marks[-1][0] if marks else None
        if caller and not self.is_cut:
            caller.marks += 1
        if not self._is_in_backward:
            layer.calls += 1
        self._move(caller, layer)
        mark = _RecordFunctionFast(layer.mark)
        marks.append((layer, mark))
        mark.__enter__()

    def _is_full(self, is_outermost: bool) -> bool:
        if self._limit is not None and self._limit.is_reached:
            return True
        calls = len(self.boundaries) // 2
        if is_outermost and self._has_traced_backward:
            return calls > _MOST_CALLS_BEFORE_ANOTHER_PASS
        return calls > _MOST_CALLS and not self._awaits_backward()

    def leave(self) -> None:
        marks = self._open[threading.get_ident()]
        if marks:
            layer, mark = marks.pop()
            mark.__exit__(None, None, None)
            self._move(layer, marks[-1][0] if marks else None)

    def _close_marks(self) -> None:
        """A mark that outlived its trace would write into freed memory."""
        while self._open[threading.get_ident()]:
            self.leave()

    def _move(self, before: TracedLayer | None, after: TracedLayer | None) -> None:
        if self._is_in_backward:
            self.recomputed_boundaries.append((_get_sequence_nr(), after))
        elif not self.is_cut:
            self.boundaries.append((_get_sequence_nr(), after))
        else:
            now_s = time.perf_counter()
            if before:
                before.unseen_s += now_s - self._since_s
            self._since_s = now_s

    def _cut(self) -> None:
        """From now on the layers are only timed."""
        if self._is_recording_forward():
            with _RecordFunctionFast(CUT_MARK):
                self.is_cut = True
            self._set_recording(False)
            self._since_s = time.perf_counter()


def _world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return 1


def _kind_of(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", type(module).__name__)
    return type(vars(module).get("_modules", {}).get("_orig_mod", module)).__name__
