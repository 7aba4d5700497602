"""Reads the points that a Python program lists or generates for a sweep."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from bench_runner.config.compose import hydra_launcher
from bench_runner.config.compose.grid import Axes, OptionsOf
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.config.compose.overrides import Axis, parse_override
from bench_runner.config.keys import has_role
from bench_runner.config.planning.request import PRESET_SECTIONS
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_EXPERIMENTS

Settings = Mapping[str, Any] | Sequence[str]  # one point: its keywords, or its overrides

_EXAMPLE = '[{"batch_size": 1}, {"batch_size": 8, "precision": "amp_bf16"}]'
_SHORT = reprlib.Repr()
_SHORT.maxdict = _SHORT.maxlist = _SHORT.maxtuple = 12
_SHORT.maxstring = 80


@dataclass(frozen=True)
class ListedPoint:
    """One entry of the user's list."""

    number: int  # from 1
    settings: Any  # as they were given

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"Point {self.number}, {_SHORT.repr(self.settings)}: {error}") from None

    def overrides(self) -> list[str]:
        if isinstance(self.settings, Mapping):
            return list(as_overrides(self.settings))
        if isinstance(self.settings, list | tuple) and all(isinstance(line, str) for line in self.settings):
            return list(self.settings)
        raise UsageError('A point is a dict such as {"batch_size": 8}, or a list such as ["batch_size=8"].')


def list_points(points: Iterable[Settings]) -> list[ListedPoint]:
    """Takes all points of a list or a generator. It stops at the first one past the limit, and parses none."""
    if callable(points):
        raise UsageError(f"Call {getattr(points, '__name__', 'the function')}(), and give its points to sweep.")
    if isinstance(points, Mapping) or not isinstance(points, Iterable):
        raise UsageError(f"{_SHORT.repr(points)} is no override, and no list of points such as {_EXAMPLE}.")
    listed = [
        ListedPoint(number, tree.copy(settings))  # A generator may yield one dict again, with other values.
        for number, settings in enumerate(islice(points, MAX_EXPERIMENTS + 1), 1)
    ]
    if not listed:
        raise UsageError("There are no points. A generator gives its points only once, so make it anew.")
    if len(listed) > MAX_EXPERIMENTS:
        raise UsageError(
            f"This sweep has more points than the limit of {MAX_EXPERIMENTS:,}. "
            "Does its generator end? If so, split it into several sweeps."
        )
    return listed


def axes_of(points: Iterable[ListedPoint], options_of: OptionsOf) -> Iterator[Axes]:
    """Yields each point's parsed overrides."""

    @cache  # Points share most of their lines, and Hydra's parser is slow.
    def parse(line: str) -> Axis:
        axis = parse_override(hydra_launcher.translate_override(line), options_of)
        if tree.is_under(axis.key, PRESET_SECTIONS) or has_role(axis.key, Role.SHARED):
            raise UsageError(f"{axis.key} holds for the whole sweep. Give it beside the points.")
        return axis

    for point in points:
        with point.named_in_errors():
            axes = {axis.key: axis for axis in map(parse, point.overrides())}
        yield axes
