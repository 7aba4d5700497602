"""Which setting to use: the fastest one that is verified and whose interval clears the baseline."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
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
from bench_runner.verify.loss import objection_to

_SAME_WORK = ("verify", "threads", "seed", "data.workers")


@dataclass(frozen=True)
class Choice:
    """The setting for one group of rows that do the same work."""

    row: Row  # If `is_baseline` and the baseline was not listed, a row that was paired with it.
    is_baseline: bool
    group: Sequence[Row]

    @property
    def row_stands_in(self) -> bool:
        """The baseline is chosen, and has no row of its own."""
        return self.is_baseline and not self.row["is_baseline"]

    @property
    def setting(self) -> Setting:
        return baseline_in(self.row).setting if self.row_stands_in else setting_of(self.row)

    @property
    def variant(self) -> dict[str, Any]:
        """Its value of each key of `variants`."""
        return first_values(self.row["config"]) | ({} if self.row_stands_in else self.row["variant"] or {})

    @property
    def rate(self) -> float:
        """Input values a second, which compares across batch and chunk sizes."""
        return work_rate(self.row) / (self.row["speedup"] if self.row_stands_in else 1)


@dataclass(frozen=True)
class Advice:
    """For one piece of work on one kind of device."""

    rows: Sequence[Row]
    # One for each batch size, or the like, that was not paired with the others. Empty if nothing can be trusted.
    choices: Sequence[Choice]


def first_input_shape(row: Row) -> list[int]:
    return row["input_shape"][0] if isinstance(row["input_shape"][0], list) else row["input_shape"]


def work_rate(row: Row) -> float:
    """Items a second, each weighed by its length or its pixels."""
    if row["realtime_factor"]:
        return float(row["realtime_factor"])
    sides = Chunk.parse(row["chunk_size"]).sides if row.get("chunk_size") else ()
    is_square_image = len(sides) == 1 and first_input_shape(row)[2:] == [sides[0]] * 2
    return float(row["batch_size"] * math.prod(sides) ** (2 if is_square_image else 1) / row["time_s"])


def is_verified(row: Row) -> bool:
    """Eager fp32 is what the others are checked against, and needs no check itself."""
    is_plain = (row["precision"], row["optimize"]) == ("fp32", "default") and row["verification"] is None
    is_plain = is_plain and not row["variant"]
    return row["status"] == Status.OK and (row["verification"] in ("passed", "partial", "loss_only") or is_plain)


def is_trusted(row: Row) -> bool:
    """Whether it may be recommended. The baseline is what the user has already, so it loses them nothing."""
    return is_verified(row) and (row["verification"] is None or bool(row.get("is_baseline")) or not objection_to(row))


def changed_switches(row: Row) -> set[str]:
    """What sets a row apart from its baseline and can matter on its device."""
    ours, theirs = setting_of(row).switches, baseline_in(row).setting.switches
    changed = {key for key in ours | theirs if ours.get(key) != theirs.get(key)} | set(row["variant"] or ())
    return changed if ran_on(row).has_cuda_switches else changed - {"tf32", "cudnn_benchmark"}


def is_improvement(row: Row) -> bool:
    is_other_batch = _shares_baseline(row) and row["batch_size"] != baseline_in(row).batch_size
    return is_trusted(row) and row["verdict"] == "faster" and bool(changed_switches(row) or is_other_batch)


def advise(rows: Sequence[Row]) -> list[Advice]:
    """Leaves out work that had only one row and nothing to compare it with."""
    subjects: dict[tuple[str, ...], dict[str, list[Row]]] = {}
    for row in _without_probes(rows):
        # A loader has advice of its own, and validation is a trade of time for quality that only the user can make.
        if row["run_id"] and benchmark_of(row).pairs:
            subject = (_task_of(row), row["benchmark"], row["device_name"])
            subjects.setdefault(subject, {}).setdefault(_group_of(row), []).append(row)
    advice = []
    for groups in subjects.values():
        own = [row for group in groups.values() for row in group]
        has_choice = len(own) > 1 and not benchmark_of(own[0]).reads_data
        if any(row["time_s"] for row in own) and (has_choice or any(row["baseline_status"] for row in own)):
            advice.append(Advice(own, list(filter(None, map(_choose, groups.values())))))
    return advice


def _without_probes(rows: Sequence[Row]) -> list[Row]:
    """Of a search, only the run that ended it counts. Its probes are quick, and know nothing of its limits."""
    staged = [row for row in rows if row["config"]["verify"].get("stage")]
    searches = {row["sweep_id"] for row in staged}
    last = {row["sweep_id"]: row for row in staged if row["config"]["verify"]["stage"] == "confirm"}
    rows = [row for row in rows if row["sweep_id"] not in searches or row is last.get(row["sweep_id"])]
    return [row for row in rows if not (row["config"].get("save_allocations") and row["samples"] == 1)]  # of `fit`


def _task_of(row: Row) -> str:
    """The same text for rows that do equal work. A resolution, an overlap or a training batch makes it another."""
    work, own = tree.copy(identity(with_first_values(row["config"]))), f"suite.{row['benchmark']}"
    work["suite"] = {row["benchmark"]: work["suite"][row["benchmark"]]}
    work["chunk_size"] = work["suite"][row["benchmark"]].pop("chunk_size", work.get("chunk_size"))
    work["batch_size"] = row["batch_size"] if benchmark_of(row).is_training else None
    for key in (*SETTING, *_SAME_WORK, f"{own}.batch_size", f"{own}.threads"):
        tree.remove(work, key)
    return json.dumps(work, sort_keys=True)


def _group_of(row: Row) -> str:
    """The same text for rows whose speed-ups are over one baseline."""
    plain = tree.copy(with_first_values(row["config"]))
    if _shares_baseline(row):
        plain["batch_size"] = plain["suite"][row["benchmark"]]["batch_size"] = None
    plain["suite"] = {row["benchmark"]: plain["suite"][row["benchmark"]]}
    return json.dumps([work_of(plain), baseline_in(row).model_dump(mode="json", exclude={"sections"})], sort_keys=True)


def _shares_baseline(row: Row) -> bool:
    """With the other batch sizes."""
    baseline = baseline_in(row)
    return bool(baseline.batch_size) and not (baseline.chunk_size or benchmark_of(row).is_training)


def _choose(group: list[Row]) -> Choice | None:
    trusted = [row for row in group if is_trusted(row)]
    if faster := list(filter(is_improvement, group)):
        return Choice(max(faster, key=lambda row: row["speedup"]), False, group)
    listed = [row for row in group if row["is_baseline"]]
    if usable := [row for row in listed if is_trusted(row)]:
        return Choice(usable[0], True, group)
    paired = [row for row in group if row["speedup"] and not _resizes_baseline(row)]
    if paired and not listed:
        return Choice(paired[0], True, group)
    # With no usable baseline, only the rows' own times are left to go by.
    steady = [row for row in trusted if not row["keeps_growing"]]
    return Choice(min(steady, key=lambda row: row["time_s"]), False, group) if steady else None


def _resizes_baseline(row: Row) -> bool:
    return bool(baseline_in(row).batch_size or baseline_in(row).chunk_size)
