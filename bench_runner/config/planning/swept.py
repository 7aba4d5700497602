"""Notes the keys that a sweep varies, so that its rows can have a column for each."""

from collections import defaultdict
from collections.abc import Callable

from bench_runner.config.compose.grid import Point
from bench_runner.config.helper_keys import helpers_of
from bench_runner.core import tree
from bench_runner.core.columns import COLUMNS
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree


class SweptKeys:
    """Finds the keys whose value differs among a sweep's points, or which only some points set."""

    def __init__(self, is_group: Callable[[str], bool]) -> None:
        self._is_group = is_group
        self._point_count = 0
        self._values: dict[str, set[str]] = defaultdict(set)  # at most two for each key, which shows that it varies
        self._points_with_key: dict[str, int] = defaultdict(int)

    def add(self, point: Point) -> None:
        self._point_count += 1
        changes = {change.key: change.value for change in point}
        for key, value in dict(tree.leaves(changes)).items():
            self._points_with_key[key] += 1
            if len(self._values[key]) < 2:
                self._values[key].add(repr(value))

    def note_in(self, plains: list[Tree]) -> None:
        """Adds the keys that need a column to each config's `swept`. A stored config keeps those of its first sweep."""
        helpers = {key for plain in plains for key in helpers_of(plain)}
        varying = [key for key in self._values if self._varies(key)]
        for key in helpers.intersection(varying, COLUMNS):
            raise UsageError(f"A swept helper key becomes a column, and the results have one named {key}. Rename it.")
        keys = [key for key in varying if key in helpers or not (key in COLUMNS or self._is_group(key))]
        for plain in plains:
            earlier_keys = plain["swept"] or ()
            plain["swept"] = list(dict.fromkeys([*earlier_keys, *keys])) or None

    def _varies(self, key: str) -> bool:
        return len(self._values[key]) > 1 or self._points_with_key[key] < self._point_count
