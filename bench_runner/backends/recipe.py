"""How an export's model.py gets a program back."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The code that loads one program, and what that code needs.

    The code may use `torch`, `folder`, and the modules of `bench_runner.portable` by their own names.
    """

    code: Sequence[str]  # leaves the forward pass in `model`
    switches: Sequence[str] = ()  # the contexts that loading and each call run in
    takes_module: bool = False  # `model` starts as the module, in its precision and layout.
    compiles_on_load: bool = False
    computes_in_torch: bool = True  # If not, only loading needs torch's threads set.
    least: Sequence[str] = ()  # the modules that it needs in the measured release or a later one
    exactly: Sequence[str] = ()  # the modules that it needs in just the measured release
    numpy_code: Sequence[str] | None = None  # like `code`, for NumPy arrays and with no torch, if that can be
    runs_side_by_side: bool = False  # Calls from several threads may overlap.
    is_native: bool = False  # It has machine code for this kind of CPU or GPU.


def combined_needs(recipes: Sequence[Recipe]) -> dict[str, Any]:
    """Returns what all the recipes' code needs together, as the other fields of a `Recipe`."""
    combined: dict[str, Any] = {}
    for field in fields(Recipe):
        values = [getattr(recipe, field.name) for recipe in recipes]
        if field.name == "runs_side_by_side":
            combined[field.name] = all(values)
        elif isinstance(values[0], bool):
            combined[field.name] = any(values)
        elif field.name not in ("code", "numpy_code"):
            combined[field.name] = list(dict.fromkeys(item for value in values for item in value))
    return combined
