"""A numeric column as a paper gives it: with a name, one unit for all rows, and its interval."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.columns import COLUMNS, SECTIONS, added_columns
from bench_runner.core.row import Row, value_of
from bench_runner.report.paper.headings import name_of
from bench_runner.status import Status

TIMES = "\N{MULTIPLICATION SIGN}"
RATES = ("throughput", "realtime_factor", "tokens_per_s", "flops_per_s")  # some work over `time_s`
SCORES = ("sdr_db", "top1_accuracy", "miou")
_OF_THE_MODEL = {column.name for column in SECTIONS["Model"]}
_SETTINGS = {column.name for column in SECTIONS["Settings"]} | {"workers", "position"}

Units = tuple[tuple[str, float], ...]  # each with its worth, from the smallest up

_COUNTS: Units = (("", 1), ("k", 1e3), ("M", 1e6), ("G", 1e9), ("T", 1e12))
_PERCENT: Units = (("%", 0.01),)
_UNITS_OF_COLUMN: dict[str, Units] = {
    **dict.fromkeys(("parameters", "trainable_parameters", "flops"), _COUNTS),
    **dict.fromkeys(("top1_accuracy", "miou", "scaling_efficiency", "loader_overhead", "label_agreement"), _PERCENT),
    **dict.fromkeys(("throughput", "queued_throughput", "compute_throughput"), (("items/s", 1),)),
    "flops_per_s": tuple((f"{prefix}FLOP/s", worth) for prefix, worth in _COUNTS),
    "tokens_per_s": (("tokens/s", 1),),
    "realtime_factor": ((f"{TIMES} real time", 1),),
    "speedup": ((TIMES, 1),),
}
_UNITS_OF_SUFFIX: dict[str, Units] = {
    "_per_s": (("1/s", 1),),
    "_s": (("µs", 1e-6), ("ms", 1e-3), ("s", 1)),
    "_bytes": (("B", 1), ("KiB", 2**10), ("MiB", 2**20), ("GiB", 2**30)),
    "_db": (("dB", 1),),
    "_percent": (("%", 1),),
    "_share": _PERCENT,
    "_mhz": (("MHz", 1),),
    "_w": (("W", 1),),
    "_j": (("J", 1),),
    "_c": (("°C", 1),),
}
_LEAST_IN_A_UNIT = 0.01


@dataclass(frozen=True)
class Quantity:
    """A column, in the unit that suits its values."""

    column: str
    name: str
    unit: str = ""
    worth: float = 1  # of the unit, in the column's own

    @classmethod
    def of(cls, column: str, rows: Sequence[Row]) -> "Quantity":
        suffix = next((suffix for suffix in _UNITS_OF_SUFFIX if column.endswith(suffix)), "")
        units = _UNITS_OF_COLUMN.get(column) or _UNITS_OF_SUFFIX.get(suffix) or (("", 1),)
        unscaled = cls(column, column)
        sizes = [abs(value) for value in map(unscaled.value, rows) if value] or [1]
        fitting = [(unit, worth) for unit, worth in units if worth <= min(max(sizes), min(sizes) / _LEAST_IN_A_UNIT)]
        unit, worth = fitting[-1] if fitting else units[0]
        return cls(column, name_of(column, unit_suffix=suffix), unit, worth)

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name

    @property
    def is_measured(self) -> bool:
        """Whether it takes a run that ended well, unlike the model's size."""
        return self.column not in _OF_THE_MODEL

    @property
    def is_timed(self) -> bool:
        return self.column.endswith(("_s", "throughput")) or self.column in RATES

    @property
    def confidence(self) -> str:
        return "99%" if self.column == "speedup" else "95%"

    def value(self, row: Row) -> float | None:
        """The row's value in this unit. A row with a wrong output has no result, however fast it was."""
        if self.is_measured and row["status"] != Status.OK:
            return None
        value = value_of(row, self.column)
        if value is None and self.column == "speedup" and row["is_baseline"]:
            return 1.0
        if value is None or self.worth == 1:
            return value
        return value / self.worth

    def interval(self, row: Row) -> tuple[float, float] | None:
        """The low and the high end of the value's interval, if it has one."""
        value = self.value(row)
        if value is None:
            return None
        if self.column == "speedup" and row["speedup_low"] and row["speedup_high"]:
            return row["speedup_low"], row["speedup_high"]
        if not (row["time_low_s"] and row["time_high_s"]):
            return None
        if self.column == "time_s":
            return row["time_low_s"] / self.worth, row["time_high_s"] / self.worth
        if self.column in RATES:
            work = value * row["time_s"]
            return work / row["time_high_s"], work / row["time_low_s"]
        return None


def is_quantity(name: str, rows: Sequence[Row]) -> bool:
    """Whether a name is that of a numeric result, and not of a setting, a config key or text."""
    column = COLUMNS.get(name) or added_columns(rows).get(name)
    return column is not None and column.kind in ("int", "float") and name not in _SETTINGS
