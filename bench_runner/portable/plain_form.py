"""Puts a model's output together as dicts, lists and tuples. This module imports no torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from bench_runner.portable.assumptions import Assumption, check_all

Layout = Sequence[Any]  # a kind and its content: a value's place, a constant, members, or pairs of a key and a member


@dataclass(frozen=True)
class PlainForm:
    """An `OutputForm` without the model's own classes."""

    layout: Layout
    assumptions: Sequence[Assumption]

    def rebuild(self, values: Sequence[Any]) -> Any:
        check_all(self.assumptions, values)
        return _filled(self.layout, values)

    def to_json(self) -> dict[str, Any]:
        return {"layout": self.layout, "assumptions": [asdict(assumption) for assumption in self.assumptions]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["layout"], [Assumption(**assumption) for assumption in saved["assumptions"]])


def _filled(layout: Layout, values: Sequence[Any]) -> Any:
    kind, content = layout
    if kind == "value":
        return values[content]
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: _filled(member, values) for key, member in content}
    members = [_filled(member, values) for member in content]
    if kind == "tuple":
        return tuple(members)
    return members
