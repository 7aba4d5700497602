"""Holds a result to the columns that were declared, so that no figure goes missing unnoticed."""

import math

from bench_runner.config.config import Config
from bench_runner.core.columns import COLUMNS, Column, joined
from bench_runner.store.record import Result


def keep_declared(config: Config, result: Result) -> None:
    """Adds the declarations of the plug-ins' own columns to the result. What fits no column leaves a warning."""
    specs = (config.suite[result.benchmark], config.optimize, config.model, config.data)
    added = joined(column for spec in specs for column in spec.columns)
    for name, value in list(result.values.items()):
        problem = _problem_with(name, value, COLUMNS.get(name) or added.get(name))
        if problem:
            del result.values[name]
            result.warnings.append(problem)
    if added:
        result.values["added_columns"] = {name: [column.kind, column.meaning] for name, column in added.items()}


def _problem_with(name: str, value: object, column: Column | None) -> str | None:
    """Says why a value cannot be stored in its column, if it cannot."""
    if not _is_finite(value):
        return f"{name} held NaN or infinity, so it is null."
    if column is None:
        return f"{name} was {value!r:.80}, and is no column. Declare it in the `columns` of its plug-in's spec."
    if not column.takes(value):
        return f"{name} was {value!r:.80}, which is no {column.kind}, so it is null."
    return None


def _is_finite(value: object) -> bool:
    if isinstance(value, dict):
        return all(_is_finite(item) for item in value.values())
    if isinstance(value, list):
        return all(_is_finite(item) for item in value)
    return not isinstance(value, float) or math.isfinite(value)
