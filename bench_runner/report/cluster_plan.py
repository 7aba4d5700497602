"""The plan of a cluster run: how training scales over a sweep's `world_size`, and what an epoch costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.console import Field
from bench_runner.report.fields import COST_FIGURES, figure, setting_fields
from bench_runner.status import Status
from bench_runner.store.differences import setting, varying_choices
from bench_runner.store.settings import benchmark_of, ran_on

TITLE = "Plan a cluster run"
LEGEND = (
    "Scaling is against one rank alone with the batch and threads of each. Communication is the share of a step that "
    "goes away without the exchange of gradients. The gain is in items/s over the fewest ranks, and is not paired."
)
# A job may ask for more of these because it has more ranks.
_GROWS_WITH_RANKS = ("world_size", "launcher.gres", "launcher.gpus_per_node", "launcher.cpus_per_task")
_UNDIVIDED_GROWTH = 0.9  # of the growth in ranks. An epoch whose items grow by that much was not divided among them.


@dataclass(frozen=True)
class ClusterPlan:
    """A table with a line for each row, and what to know before relying on it."""

    fields: list[Field[Row]]
    rows: list[Row]
    notes: list[str]


def cluster_plan(rows: Sequence[Row]) -> ClusterPlan | None:
    """Returns the plan for the rows of one model, benchmark and kind of device, if they train at several sizes."""
    options = benchmark_of(rows[0])
    timed = [row for row in rows if row["status"] == Status.OK]
    if not (options.is_training and options.uses_ranks and timed) or len(set(map(_ranks, rows))) < 2:
        return None

    varying = [key for key in varying_choices(rows) if key != "world_size"]
    series_by_settings: dict[str, list[Row]] = {}
    for row in rows:
        settings = [setting(row, key) for key in varying if key not in _GROWS_WITH_RANKS]
        series_by_settings.setdefault(repr(settings), []).append(row)
    all_series = [sorted(series, key=_ranks) for series in series_by_settings.values()]
    bases = {id(row): base for series in all_series for row, base in _with_base(series)}

    def gain_text(row: Row) -> str:
        if id(row) not in bases:
            return ""
        return f"{row['throughput'] / bases[id(row)]['throughput']:.2f}x"

    fields: list[Field[Row]] = [
        Field("ranks", lambda row: str(_ranks(row))),
        *setting_fields(varying),
        Field("status", lambda row: "" if row["status"] == Status.OK else row["status"], is_number=False),
        figure("items/s", "throughput", units.rate),
        Field("gain", gain_text),
        Field("scaling", lambda row: _share_text(row, row["scaling_efficiency"], on_one_rank=1)),
        Field("communication", lambda row: _share_text(row, row["communication_share"], on_one_rank=0)),
        figure("epoch's steps", "epoch_steps", "{:,}".format),
        figure("hours", "epoch_s", lambda seconds: units.hours(seconds / 3600)),
        *COST_FIGURES,
    ]
    notes = [*_about_the_epoch(timed), *_about_the_division(all_series), *_about_the_machines(timed)]
    return ClusterPlan(fields, [row for series in all_series for row in series], notes)


def _ranks(row: Row) -> int:
    """Returns the ranks that a row was to run on, which a failed row has only in its config."""
    return int(setting(row, "world_size") or 1)


def _with_base(series: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Pairs each timed row with the one that has the fewest ranks, if that is one row and there are others."""
    timed = [row for row in series if row["status"] == Status.OK]
    if len(timed) < 2 or _ranks(timed[0]) == _ranks(timed[1]):
        return []
    return [(row, timed[0]) for row in timed]


def _share_text(row: Row, share: float | None, on_one_rank: float) -> str:
    if row["status"] == Status.OK and _ranks(row) == 1:
        share = on_one_rank
    if share is None:
        return ""
    return f"{share:.0%}"


def _about_the_epoch(rows: Sequence[Row]) -> Iterator[str]:
    if not benchmark_of(rows[0]).reads_data:
        yield (
            f"An epoch's hours need a data set's length, and {rows[0]['benchmark']} reads no data. "
            "Use suite=pipeline, with your data or with data.items=N."
        )
        return
    if any(row["epoch_s"] is None for row in rows):
        yield "An epoch's hours need the data set's length. Give it a __len__, or add suite.pipeline.epochs=1."
    if any(row["data"] == "synthetic" for row in rows):
        yield "The data is synthetic: an epoch is data.items long, and its hours leave out reading real data."
    if any(row["epoch_kind"] == "projected" for row in rows):
        yield "The hours are projected from the timed steps, and leave out validation and checkpoints."


def _about_the_division(all_series: Sequence[Sequence[Row]]) -> Iterator[str]:
    """Warns if an epoch has more items on more ranks, beyond those that fill up its last batch."""
    for series in all_series:
        for row, base in _with_base(series):
            if row is base or not (row["epoch_steps"] and base["epoch_steps"]):
                continue
            items_in_a_step = row["throughput"] * row["time_s"]
            items_of_base = base["epoch_steps"] * base["throughput"] * base["time_s"]
            growth = row["epoch_steps"] * items_in_a_step / items_of_base
            if row["epoch_steps"] > 1 and growth > max(1.5, _UNDIVIDED_GROWTH * _ranks(row) / _ranks(base)):
                yield (
                    "The data set is not divided among the ranks, so each goes through all of it in an epoch. "
                    "Have data.target divide it by its rank and world_size."
                )
                return


def _about_the_machines(rows: Sequence[Row]) -> Iterator[str]:
    crowded = sorted({_ranks(row) for row in rows if row["ranks_share_cores"]})
    if crowded:
        yield (
            f"With world_size={','.join(map(str, crowded))} the ranks have more threads than there are cores. "
            "They wait for each other's turn, so those figures say nothing of a cluster."
        )
    if any(row["cpu_shared"] for row in rows):
        yield "Another program kept the cores busy, which slows several ranks more than one."
    if any(row["gpu_shared"] for row in rows):
        yield "Another process computed on a GPU, so these figures are not those of a GPU for each rank."
    if all(row["slurm_nodes"] in (None, row["slurm_node"]) for row in rows):
        shared = "one machine" if ran_on(rows[0]).is_accelerator else "one machine's CPU and memory"
        yield f"The ranks shared {shared}, so no network is in these figures. launcher.nodes=2 would measure one."
