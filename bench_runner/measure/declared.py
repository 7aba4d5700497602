"""Holds a result to the columns that were declared, so that no figure goes missing unnoticed."""

import math

from bench_runner.config.config import Config
from bench_runner.core.columns import COLUMNS, joined
from bench_runner.store.record import Result


def keep_declared(config: Config, result: Result) -> None:
    """Adds the declarations of the plug-ins' own columns to the result. What fits no column leaves a warning."""
    specs = (config.suite[result.benchmark], config.optimize, config.model, config.data)
    added = joined(column for spec in specs for column in spec.columns)
    for name, value in list(result.values.items()):
        if not _is_finite(value):
            problem = f"{name} held NaN or infinity, so it is null."
        elif (column := COLUMNS.get(name) or added.get(name)) is None:
            problem = f"{name} was {value!r:.80}, and is no column. Declare it in the `columns` of its plug-in's spec."
        elif not column.takes(value):
            problem = f"{name} was {value!r:.80}, which is no {column.kind}, so it is null."
        else:
            continue
        del result.values[name]
        result.warnings.append(problem)
    if added:
        result.values["added_columns"] = {name: [column.kind, column.meaning] for name, column in added.items()}


def _is_finite(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
