"""Chooses among the rows of a sweep: the fastest setting that is verified and whose interval clears the baseline."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.config.planning.groups import work_of
from bench_runner.config.setting import SETTING, Setting
from bench_runner.config.signature import identity
from bench_runner.config.variants import first_values, with_first_values
from bench_runner.core import tree
from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.settings import baseline_in, benchmark_of, ran_on, setting_of
from bench_runner.tuning.stage import Stage, stage_of
from bench_runner.verify.loss import objection_to

_SAME_WORK = ("verify", "threads", "seed", "data.workers")  # Rows that differ in these keys still do equal work.


@dataclass(frozen=True)
class Choice:
    """The setting for one group of rows that do the same work."""

    row: Row  # If `is_baseline` and the baseline was not listed, a row that was paired with it.
    is_baseline: bool
    group: Sequence[Row]

    @property
    def row_stands_in(self) -> bool:
        """Whether the baseline is chosen, and has no row of its own."""
        return self.is_baseline and not self.row["is_baseline"]

    @property
    def setting(self) -> Setting:
        if self.row_stands_in:
            return baseline_in(self.row).setting
        return setting_of(self.row)

    @property
    def variant(self) -> dict[str, Any]:
        """The chosen value of each key of `variants`."""
        firsts = first_values(self.row["config"])
        if self.row_stands_in:
            return firsts
        return firsts | (self.row["variant"] or {})

    @property
    def rate(self) -> float:
        """Input values a second, which compares across batch and chunk sizes."""
        if self.row_stands_in:
            assert self.row["speedup"] is not None
            return work_rate(self.row) / self.row["speedup"]
        return work_rate(self.row)


@dataclass(frozen=True)
class Advice:
    """The choices for one piece of work on one kind of device."""

    rows: Sequence[Row]
    # One for each batch size, or the like, that was not paired with the others. Empty if nothing can be trusted.
    choices: Sequence[Choice]


def first_input_shape(row: Row) -> list[int]:
    shape: list[Any] = row["input_shape"]
    if isinstance(shape[0], list):
        return shape[0]
    return shape


def work_rate(row: Row) -> float:
    """Returns the items a second, each weighed by its length or its pixels."""
    if row["realtime_factor"]:
        return float(row["realtime_factor"])
    if row.get("calls"):
        return float(row["throughput"])
    chunk_size = row.get("chunk_size")
    sides = Chunk.parse(chunk_size).sides if chunk_size else ()
    values_per_item = math.prod(sides)
    is_square_image = len(sides) == 1 and first_input_shape(row)[2:] == [sides[0], sides[0]]
    if is_square_image:
        values_per_item = sides[0] ** 2
    return float(row["batch_size"] * values_per_item / row["time_s"])


def is_verified(row: Row) -> bool:
    """Whether a row ran and passed its check. Eager fp32 is what the others are checked against, and needs none."""
    if row["status"] != Status.OK:
        return False
    if row["verification"] is None:
        return (row["precision"], row["optimize"]) == ("fp32", "default") and not row["variant"]
    return row["verification"] in ("passed", "partial", "loss_only")


def is_trusted(row: Row) -> bool:
    """Whether a row may be recommended. The baseline is what the user has already, so it loses them nothing."""
    if not is_verified(row):
        return False
    if row["verification"] is None or row.get("is_baseline") or not objection_to(row):
        return True
    return _confirms_the_baseline(row)


def _confirms_the_baseline(row: Row) -> bool:
    """Whether a row is a search's run of its baseline against itself, as it is to confirm the best size.

    Labels are compared, since an int8 probe also names the float layers that an earlier one found.
    """
    if stage_of(row) is not Stage.CONFIRM or row["variant"]:
        return False
    return setting_of(row).label() == baseline_in(row).setting.label()


def changed_switches(row: Row) -> set[str]:
    """Returns the switches that set a row apart from its baseline and can matter on its device."""
    switches = setting_of(row).switches
    baseline_switches = baseline_in(row).setting.switches
    changed = {key for key in switches | baseline_switches if switches.get(key) != baseline_switches.get(key)}
    changed |= set(row["variant"] or ())
    if ran_on(row).has_cuda_switches:
        return changed
    return changed - {"tf32", "cudnn_benchmark"}


def advise(rows: Sequence[Row]) -> list[Advice]:
    """Returns advice for each piece of work, unless it had only one row and nothing to compare that with."""
    groups_by_work: dict[tuple[str, ...], dict[str, list[Row]]] = {}
    for row in _without_probes(rows):
        # Validation is a trade of time for quality that only the user can make.
        if row["run_id"] and benchmark_of(row).pairs:
            work = (_work_key(row), row["benchmark"], row["device_name"])
            groups_by_work.setdefault(work, {}).setdefault(_group_key(row), []).append(row)
    advice = []
    for groups in groups_by_work.values():
        work_rows = [row for group in groups.values() for row in group]
        has_time = any(row["time_s"] for row in work_rows)
        has_choice = len(work_rows) > 1 and not benchmark_of(work_rows[0]).reads_data
        has_baseline = any(row["baseline_status"] for row in work_rows)
        if has_time and (has_choice or has_baseline):
            choices = [choice for choice in map(_choose, groups.values()) if choice]
            advice.append(Advice(work_rows, choices))
    return advice


def _without_probes(rows: Sequence[Row]) -> list[Row]:
    """Of a search, only the run that gave its answer counts. Its probes are quick, and know nothing of its limits."""
    searches = {row["sweep_id"] for row in rows if stage_of(row)}
    answers = {search: _answer_among([row for row in rows if row["sweep_id"] == search]) for search in searches}

    def is_probe(row: Row) -> bool:
        is_of_search = row["sweep_id"] in searches and row is not answers[row["sweep_id"]]
        is_of_fit = bool(row["config"].get("save_allocations")) and row["samples"] == 1
        return is_of_search or is_of_fit

    return [row for row in rows if not is_probe(row)]


def _answer_among(rows: Sequence[Row]) -> Row | None:
    """Returns the last confirming run of a search. One that used spare time to try for more has to be faster."""
    staged = [row for row in rows if stage_of(row)]
    ends = [list(in_a_row)[-1] for stage, in_a_row in groupby(staged, stage_of) if stage is Stage.CONFIRM]
    improvements = [row for row in ends if _is_improvement(row) and not _confirms_the_baseline(row)]
    if improvements:
        return max(improvements, key=lambda row: row["speedup"] or 0)
    return next(filter(is_trusted, ends), ends[-1] if ends else None)


def _work_key(row: Row) -> str:
    """Returns the same text for rows that do equal work. A resolution, an overlap or a training batch changes it."""
    benchmark = row["benchmark"]
    work = tree.copy(identity(with_first_values(row["config"])))
    work["suite"] = {benchmark: work["suite"][benchmark]}
    work["chunk_size"] = work["suite"][benchmark].pop("chunk_size", work.get("chunk_size"))
    work["batch_size"] = row["batch_size"] if benchmark_of(row).is_training else None
    for key in (*SETTING, *_SAME_WORK, f"suite.{benchmark}.batch_size", f"suite.{benchmark}.threads"):
        tree.remove(work, key)
    return json.dumps(work, sort_keys=True)


def _group_key(row: Row) -> str:
    """Returns the same text for rows whose speed-ups are over one baseline."""
    benchmark = row["benchmark"]
    plain = tree.copy(with_first_values(row["config"]))
    plain["suite"] = {benchmark: plain["suite"][benchmark]}
    if _shares_baseline(row):
        plain["batch_size"] = None
        plain["suite"][benchmark]["batch_size"] = None
    baseline = baseline_in(row).model_dump(mode="json", exclude={"sections"})
    return json.dumps([work_of(plain), baseline], sort_keys=True)


def _shares_baseline(row: Row) -> bool:
    """Whether the rows of other batch sizes have the same baseline as this one."""
    baseline = baseline_in(row)
    return bool(baseline.batch_size) and not (baseline.chunk_size or benchmark_of(row).is_training)


def _choose(group: list[Row]) -> Choice | None:
    improvements = [row for row in group if _is_improvement(row)]
    if improvements:
        return Choice(max(improvements, key=lambda row: row["speedup"] or 0), is_baseline=False, group=group)
    baselines = [row for row in group if row["is_baseline"]]
    for row in baselines:
        if is_trusted(row):
            return Choice(row, is_baseline=True, group=group)
    paired = [row for row in group if row["speedup"] and not _resizes_baseline(row)]
    if paired and not baselines:
        return Choice(paired[0], is_baseline=True, group=group)
    # With no usable baseline, only the rows' own times are left to go by.
    steady = [row for row in group if is_trusted(row) and not row["keeps_growing"]]
    if steady:
        return Choice(min(steady, key=lambda row: row["time_s"]), is_baseline=False, group=group)
    return None


def _is_improvement(row: Row) -> bool:
    is_other_batch = _shares_baseline(row) and row["batch_size"] != baseline_in(row).batch_size
    return is_trusted(row) and row["verdict"] == "faster" and bool(changed_switches(row) or is_other_batch)


def _resizes_baseline(row: Row) -> bool:
    return bool(baseline_in(row).batch_size or baseline_in(row).chunk_size)
