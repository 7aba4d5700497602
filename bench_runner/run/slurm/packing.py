"""Packs whole groups of experiments into a few array jobs."""

import heapq
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from bench_runner.config.config import Config
from bench_runner.config.planning.groups import place_of
from bench_runner.core import units
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree
from bench_runner.run.slurm.estimate import estimate_s
from bench_runner.run.slurm.spec import SlurmSpec
from bench_runner.store import scheduler
from bench_runner.store.store import Store
from bench_runner.store.task import Task, in_groups

_DEFAULT_LIMIT_MIN = 60
_FILL = 0.5  # of the time limit, since the estimates are rough
_LEAST_JOBS = 8
_LEAST_CORES = 2
_USUAL_ARRAY_TASKS = 1001


@dataclass
class Load:
    """The work of one job."""

    tasks: list[Task] = field(default_factory=list)
    estimate_s: float = 0.0


@dataclass(frozen=True)
class Array:
    """One call of sbatch."""

    launcher: SlurmSpec  # with its defaults worked out
    loads: list[Load]
    waits_for_previous: bool = False  # to keep within array_parallelism, which SLURM applies to each array


def slurm_spec(config: Config) -> SlurmSpec:
    assert isinstance(config.launcher, SlurmSpec)
    return config.launcher


def known_partitions() -> list[scheduler.Partition]:
    """The cluster's partitions. Empty on a machine without SLURM, where a dry run still works."""
    with suppress(scheduler.NoAnswer):
        return scheduler.partitions()
    return []


def settled_launcher(configs: Sequence[Config], partitions: Sequence[scheduler.Partition]) -> SlurmSpec:
    """The launcher of experiments that share one, with the GPUs, cores and time that it leaves open."""
    launcher = slurm_spec(configs[0])
    settled: Tree = {"timeout_min": _time_limit(launcher, partitions)}
    settled["name"] = launcher.name or " ".join((configs[0].name or "").split()) or "bench-runner"
    ranks = configs[0].world_size
    on_gpus = launcher.granted(configs[0].device).is_accelerator
    least_nodes = 1
    if on_gpus and launcher.gpus:
        least_nodes = math.ceil(ranks / launcher.gpus)
    on_each = math.ceil(ranks / (launcher.nodes or least_nodes))
    settled["nodes"] = math.ceil(ranks / on_each)
    if settled["nodes"] < least_nodes:
        raise UsageError(
            f"world_size={ranks} needs {on_each} GPUs on each of {settled['nodes']} nodes, not {launcher.gpus}."
        )
    if launcher.asks_for_gpus is None and on_gpus:
        settled["gpus_per_node"] = on_each
    if not (launcher.cpus_per_task or launcher.cpus_per_gpu or "cpus-per-task" in launcher.extra_options):
        settled["cpus_per_task"] = max(_LEAST_CORES, on_each * max(map(_cores, configs)))
    return launcher.model_copy(update=settled)


def _cores(config: Config) -> int:
    """The cores that one rank needs: for its threads and its loader's workers."""
    counts = [config.threads, *(options.threads for options in config.suite.values())]
    workers = config.data.workers if config.reads_data else 0
    return max((count for count in counts if isinstance(count, int)), default=1) + workers


def _time_limit(launcher: SlurmSpec, partitions: Sequence[scheduler.Partition]) -> int:
    """A job's minutes. SLURM may take a job that is over its partition's limit, and then never start it."""
    if launcher.partition:
        names = launcher.partition.split(",")
        known = [partition.name for partition in partitions]
        for name in names:
            if known and name not in known:
                raise UsageError(f"launcher.partition={name} does not exist. {nearest(name, known)}")
        chosen = [partition for partition in partitions if partition.name in names]
    else:
        chosen = [partition for partition in partitions if partition.is_default]
    most = max((partition.limit_min or math.inf for partition in chosen), default=math.inf)
    if launcher.timeout_min and launcher.timeout_min > most and not launcher.qos:  # A QoS can lift the limit.
        raise UsageError(
            f"launcher.timeout_min={launcher.timeout_min} is over the {most} minutes that partition "
            f"{chosen[0].name} allows. A job that runs out of time is requeued, so a lower limit loses nothing."
        )
    return launcher.timeout_min or int(min(_DEFAULT_LIMIT_MIN, most))


def pack(store: Store, tasks: Sequence[Task], warn: Callable[[str], None]) -> list[Array]:
    """The arrays that run the tasks: one for each partition or constraint, or more if SLURM's size limit needs it."""
    by_place: dict[str, list[Task]] = {}
    for task in tasks:
        by_place.setdefault(place_of(task.experiment.plain), []).append(task)
    partitions = known_partitions()
    array_size = scheduler.cluster().max_array_tasks if partitions else _USUAL_ARRAY_TASKS
    arrays = []
    for place_tasks in by_place.values():
        launcher = settled_launcher([task.experiment.config for task in place_tasks], partitions)
        device = launcher.granted(place_tasks[0].experiment.config.device)
        groups = [
            Load(group, sum(estimate_s(store, task, device) for task in group)) for group in in_groups(place_tasks)
        ]
        assert launcher.timeout_min is not None
        limit_s = 60 * launcher.timeout_min
        loads = _share_out(groups, launcher, limit_s)
        longest_s = max(load.estimate_s for load in loads)
        if longest_s > limit_s:
            warn(
                f"A job may need {units.clock(longest_s)}, and launcher.timeout_min is {launcher.timeout_min}. "
                f"It is requeued up to {units.counted(launcher.max_num_timeout, 'time')}."
            )
        is_limited = launcher.array_parallelism < len(loads)
        for start in range(0, len(loads), array_size):
            waits = is_limited and start > 0
            arrays.append(Array(launcher, loads[start : start + array_size], waits_for_previous=waits))
    return arrays


def _share_out(groups: list[Load], launcher: SlurmSpec, limit_s: float) -> list[Load]:
    """The jobs' loads. Each group, the longest first, goes to the job with the least work."""
    needed = math.ceil(sum(group.estimate_s for group in groups) / (_FILL * limit_s))
    count = min(len(groups), launcher.jobs or max(needed, min(_LEAST_JOBS, launcher.array_parallelism)))
    loads = [Load() for _ in range(count)]
    lightest = [(0.0, index) for index in range(count)]  # a heap
    for group in sorted(groups, key=lambda group: -group.estimate_s):
        index = lightest[0][1]
        loads[index].tasks += group.tasks
        loads[index].estimate_s += group.estimate_s
        heapq.heapreplace(lightest, (loads[index].estimate_s, index))
    for load in loads:  # A job keeps the plan's order.
        load.tasks.sort(key=lambda task: task.position)
    return loads
