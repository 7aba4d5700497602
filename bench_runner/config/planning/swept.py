"""Notes the keys that a sweep varies, so that its rows can have a column for each."""

from collections import defaultdict
from collections.abc import Callable

from bench_runner.config.compose.grid import Point
from bench_runner.core import tree
from bench_runner.core.columns import COLUMNS
from bench_runner.core.tree import Tree


class SweptKeys:
    def __init__(self, is_group: Callable[[str], bool]) -> None:
        self._is_group, self._points = is_group, 0
        self._values: dict[str, set[str]] = defaultdict(set)
        self._counts: dict[str, int] = defaultdict(int)

    def see(self, point: Point) -> None:
        self._points += 1
        for key, value in dict(tree.leaves({change.key: change.value for change in point})).items():
            self._counts[key] += 1
            if len(self._values[key]) < 2:
                self._values[key].add(repr(value))

    def note_in(self, plains: list[Tree]) -> None:
        """A stored config keeps those of its own sweep."""
        varied = (key for key, values in self._values.items() if len(values) > 1 or self._counts[key] < self._points)
        keys = [key for key in varied if key not in COLUMNS and not self._is_group(key)]
        for plain in plains:
            plain["swept"] = list(dict.fromkeys([*(plain["swept"] or ()), *keys])) or None
