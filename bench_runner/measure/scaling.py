"""The figures that a cluster run is planned by: how well the ranks scale, and what an epoch on them costs."""

import math

from bench_runner.config.baseline import on_one_rank
from bench_runner.core.columns import Figures
from bench_runner.run.machine import ranks_on_each
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.store.record import Result
from bench_runner.timing.alone import time_alone
from bench_runner.timing.communication import communication_share
from bench_runner.timing.figures import time_columns
from bench_runner.timing.telemetry import Telemetry


def one_rank_of(factory: WorkerFactory, result: Result) -> WorkerFactory:
    """Returns the workers of a single rank, with the batch and the threads that each of the factory's had."""
    config = on_one_rank(factory.config, factory.benchmark, result.values["threads"])
    return WorkerFactory(config, factory.benchmark, factory.context)


def add_scaling(factory: WorkerFactory, result: Result) -> None:
    """Compares several ranks with one alone, and with themselves when they exchange no gradients."""
    columns = result.values
    try:
        with one_rank_of(factory, result) as single:
            alone = time_columns(single, time_alone(single, {}, Telemetry(None)))
    except WorkerFailed as failure:
        result.warnings.append(f"There is no scaling efficiency, because one rank alone failed: {failure}")
    else:
        columns["one_rank_time_s"] = alone["time_s"]
        columns["scaling_efficiency"] = columns["throughput"] / (factory.ranks * alone["throughput"])

    steps_in_a_process = math.ceil(columns["samples"] / columns["processes"])
    try:
        columns["communication_share"] = communication_share(factory, columns["time_s"], steps_in_a_process)
    except WorkerFailed as failure:
        result.warnings.append(f"There is no share of communication, because its run failed: {failure}")


def resource_columns(factory: WorkerFactory, columns: Figures) -> Figures:
    """Returns whether the ranks were short of cores, and an epoch's GPU hours or, on a CPU, its core hours."""
    context = factory.context
    ranks_here = ranks_on_each(factory.ranks, context.other_nodes)
    cores_here = context.cores or math.inf
    threads = columns["threads"]
    resources: Figures = {}
    if factory.ranks > 1:
        resources["ranks_share_cores"] = ranks_here > 1 and ranks_here * threads > cores_here
    if not columns.get("epoch_s"):
        return resources

    hours = columns["epoch_s"] / 3600
    if context.kind.is_accelerator:
        return resources | {"epoch_gpu_hours": hours * factory.ranks}
    cores_for_a_rank = min(threads + (columns.get("workers") or 0), cores_here / ranks_here)
    return resources | {"epoch_core_hours": hours * factory.ranks * cores_for_a_rank}
