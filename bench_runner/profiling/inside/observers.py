"""Drives the observers, and keeps their faults from the script."""

import traceback
from collections.abc import Callable
from typing import Any

from bench_runner.profiling.inside.observer import Observer
from bench_runner.profiling.inside.thread_log import ThreadLog


class Observers:
    def __init__(self, observers: dict[str, Observer]) -> None:
        self._observers = observers
        self._working = list(observers.values())
        self.inspector: Observer | None = None
        self.inspected_log: ThreadLog | None = None
        self.inspections = 0  # that have begun
        self.faults: dict[str, str] = {}  # by observer

    def tell(self, method: str, *args: Any) -> None:
        """Calls a method of each observer."""
        for observer in self._working:
            try:
                getattr(observer, method)(*args)
            except Exception:
                self._give_up(observer)

    def offer_step(self, log: ThreadLog, steps: int, elapsed_s: float) -> bool:
        """Gives the thread's next step to the first observer that wants it. Returns whether one does."""
        if self.inspector is not None:
            return False
        for observer in self._working:
            if self._call(observer, observer.wants_inspection, steps, elapsed_s):
                self.inspector = observer
                self.inspected_log = log
                self.inspections += 1
                return True
        return False

    def begin_inspection(self) -> None:
        if self.inspector is not None:
            self._call(self.inspector, self.inspector.begin_inspection)

    def end_inspection(self) -> None:
        observer = self.inspector
        if observer is not None:
            self._call(observer, observer.end_inspection)
        self.inspector = None
        self.inspected_log = None

    def results(self) -> dict[str, Any]:
        """Returns the results of the observers that have not failed."""
        working = {name: observer for name, observer in self._observers.items() if name not in self.faults}
        results = {name: self._call(observer, observer.result) for name, observer in working.items()}
        return {name: result for name, result in results.items() if name not in self.faults}

    def _call(self, observer: Observer, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception:
            self._give_up(observer)
            return None

    def _give_up(self, observer: Observer) -> None:
        name = next(name for name, other in self._observers.items() if other is observer)
        self.faults[name] = traceback.format_exc().strip().splitlines()[-1]
        self._working = [other for other in self._working if other is not observer]
