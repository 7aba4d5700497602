"""The switches and modes that a program was measured under, entered for one call and put back after it."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from bench_runner.portable import switches

Contexts = Sequence[AbstractContextManager[object]]


def _entered(contexts: Contexts) -> ExitStack | None:
    if not contexts:
        return None
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        return stack.pop_all()


class Gate:
    """Lets calls overlap if they want the same process-wide switches. The first sets them, and the last resets them.

    A call that wants others waits, and calls that come after it wait behind it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[object] = deque()
        self._threads: set[int] = set()  # that are inside
        self._wanted: object = None
        self._switches: ExitStack | None = None

    def is_inside(self) -> bool:
        return threading.get_ident() in self._threads

    def enter(self, wanted: object, differing: Callable[[], Contexts]) -> None:
        """`wanted` is equal for calls that may overlap. `differing` returns the switches that must be changed."""
        with self._lock:
            if self._queue or not self._admits(wanted):
                self._wait_for(wanted)
            if not self._threads:
                self._switches = _entered(differing())
                self._wanted = wanted
            self._threads.add(threading.get_ident())

    def leave(self) -> None:
        with self._lock:
            self._threads.remove(threading.get_ident())
            if self._queue:
                self._changed.notify_all()
            if self._switches and not self._threads:
                self._switches.close()

    def _admits(self, wanted: object) -> bool:
        return not self._threads or wanted == self._wanted

    def _wait_for(self, wanted: object) -> None:
        ticket = object()
        self._queue.append(ticket)
        try:
            self._changed.wait_for(lambda: self._queue[0] is ticket and self._admits(wanted))
        finally:
            self._queue.remove(ticket)
            self._changed.notify_all()


# Each export has its own copy of this package, so what they share lies outside it.
_GATE: Gate = vars(sys).setdefault("_export_switches", Gate())


class CallContext:
    """The measurement's contexts, whatever the caller's are. Others would change results, or compile again."""

    def __init__(
        self,
        device: str,
        tf32: bool | None = None,
        threads: int | None = None,
        cudnn_benchmark: bool = False,
        of_mode: Callable[[], Contexts] | None = None,
    ) -> None:
        """`of_mode` returns a mode's own switches. Nothing is known of them, so a call with those runs alone."""
        self.device = torch.device(device)
        self._device_type = self.device.type
        self._tf32 = tf32
        self._threads = threads
        self._cudnn_benchmark = cudnn_benchmark
        self._of_mode = of_mode
        self._wanted = (self._device_type, switches.wanted_precisions(self._device_type, tf32), cudnn_benchmark)

    @contextmanager
    def entered(self, with_gradients: bool = False) -> Iterator[None]:
        is_nested = _GATE.is_inside()
        contexts: list[AbstractContextManager[object]] = []
        if is_nested:
            contexts += self._of_process()
        elif self._of_mode:
            _GATE.enter(object(), self._of_process)
        else:
            _GATE.enter(self._wanted, self._of_process)
        stack = None
        had_gradients = torch.is_grad_enabled()
        try:
            stack = _entered(contexts + self._of_thread())
            torch._C._set_grad_enabled(with_gradients)
            yield
        finally:
            if stack:
                stack.close()
            torch._C._set_grad_enabled(had_gradients)
            if not is_nested:
                _GATE.leave()

    def _of_process(self) -> list[AbstractContextManager[object]]:
        """Returns the process-wide switches that are not as they were measured."""
        contexts: list[AbstractContextManager[object]] = []
        if not switches.has_tf32(self._device_type, self._tf32):
            contexts.append(switches.tf32(self._device_type, self._tf32))
        if self._device_type == "cuda" and torch.backends.cudnn.benchmark != self._cudnn_benchmark:
            contexts.append(switches.attribute(torch.backends.cudnn, "benchmark", self._cudnn_benchmark))
        if self._of_mode:
            contexts += self._of_mode()
        return contexts

    def _of_thread(self) -> list[AbstractContextManager[object]]:
        """Returns the same for what each thread has of its own."""
        contexts: list[AbstractContextManager[object]] = []
        if self._threads and torch.get_num_threads() != self._threads:
            contexts.append(switches.threads(self._threads))
        if self._device_type == "cuda":
            contexts.append(torch.cuda.device(self.device))
        if torch.is_autocast_enabled(self._device_type):
            contexts.append(torch.autocast(self._device_type, enabled=False))
        if torch.is_inference_mode_enabled():
            contexts.append(torch.inference_mode(False))
        return contexts
