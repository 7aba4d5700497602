"""What `apply` puts in the place of a module's `forward`, or of its `generate`."""

import threading
import warnings
from operator import getitem
from typing import Any

import torch

from bench_runner.portable import applied
from bench_runner.portable.call_counts import CallCounts
from bench_runner.portable.fast_path import TRACED, GuardedPath
from bench_runner.status import NotFast


class FastForward:
    """Runs the program for the calls that it was proven for, and the user's own code for all others."""

    # With no `__dict__`, a `functools.wraps` around it copies nothing of ours.
    __slots__ = (
        "__signature__",
        "__weakref__",
        "__wrapped__",
        "_note_tracing",
        "counts",
        "method",
        "module",
        "path",
        "wraps_attribute",
    )

    def __init__(self, path: GuardedPath[Any]) -> None:
        """Takes the place of the module's method."""
        self.module = path.module
        self.counts = counts = CallCounts()
        self.path: GuardedPath[Any] | None = path
        self.method = path.method
        self.wraps_attribute = path.method in vars(path.module)
        self.__wrapped__ = getattr(path.module, path.method)
        self.__signature__ = path.signature

        def note_tracing() -> bool:
            return counts.note_original(TRACED)

        # This is torch.compiler.assume_constant_result, without importing the compiler. So it runs once, untraced.
        vars(note_tracing)["_dynamo_marked_constant"] = True
        self._note_tracing = note_tracing
        vars(path.module)[path.method] = self
        applied.ALL.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            self._note_tracing()
            return self.__wrapped__(*args, **kwargs)
        path = self.path
        if path is None or (applied.PROBING and threading.get_ident() in applied.PROBING):
            return self.__wrapped__(*args, **kwargs)
        try:
            output = path.run(args, kwargs)
        except NotFast as refusal:
            reason = str(refusal)
            is_news = self.counts.note_original(reason) and not refusal.is_by_choice
        else:
            cause = path.why_slow()
            if not cause:
                self.counts.note_fast()
            elif self.counts.note_original(cause):
                self._warn(cause)
            return output
        output = self.__wrapped__(*args, **kwargs)
        if is_news:
            self._warn(reason)
        return output

    def _warn(self, reason: str) -> None:
        warnings.warn(f"{reason}. Such calls run in your model's own code, with no speed-up.", stacklevel=3)

    def remove(self) -> None:
        """Puts the earlier method back. Within a wrapper that came later, this one stays, and passes every call on."""
        self.path = None
        applied.ALL.discard(self)
        attributes = vars(self.module)
        for name in [name for name, value in attributes.items() if value is self]:
            if name == self.method and not self.wraps_attribute:
                del attributes[name]
            else:
                attributes[name] = self.__wrapped__

    def __getattr__(self, name: str) -> Any:
        """Gives what the user's own method has, such as its name and its code."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets its own code back, so that it needs no export."""
        if self.wraps_attribute:
            return getitem, ([self.__wrapped__], 0)
        return getattr, (self.module, self.method)
