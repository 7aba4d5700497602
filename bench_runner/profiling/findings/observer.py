"""Gathers, inside the script, what the rules need."""

from typing import Any

from bench_runner.profiling.inside.observer import Observer


class FindingsObserver(Observer):
    def result(self) -> Any:
        return None
