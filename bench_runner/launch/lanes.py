"""Shares a sweep out among this machine's GPUs: one job on each, which takes the next group when it is free."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from bench_runner.launch.device_lock import DeviceLock
from bench_runner.launch.devices import Devices
from bench_runner.launch.job import Job, Listener
from bench_runner.launch.task import Task, in_groups
from bench_runner.launch.workers import WorkerPool
from bench_runner.results.store import Store

_ANY_GPU = ("auto", "cuda")


def run_tasks(store: Store, sweep_id: str, tasks: Sequence[Task], devices: Devices, listener: Listener) -> None:
    """Experiments that name their device, take several or take the CPU run one at a time after the others."""
    single = [task for task in tasks if task.experiment.config["world_size"] == 1]
    free = [task for task in single if task.experiment.config["device"] in _ANY_GPU and devices.gpu_count > 1]
    if free and not _run_on_all_gpus(store, sweep_id, free, devices, listener):
        return
    shared_out = {task.position for task in free}
    with Job(store, sweep_id, devices, listener) as job:
        job.run(task for task in tasks if task.position not in shared_out)


def _alike_gpus(devices: Devices, listener: Listener) -> list[int]:
    """Half a sweep on each of two kinds of GPU would answer for neither."""
    names = [devices.describe(f"cuda:{index}")["device_name"] for index in range(devices.gpu_count)]
    for index, name in enumerate(names):
        if name != names[0]:
            listener.note(
                f"cuda:{index} ({name}) is of another kind, and stays idle. To use it, add device=cuda:{index}."
            )
    return [index for index, name in enumerate(names) if name == names[0]]


def _run_on_all_gpus(store: Store, sweep_id: str, tasks: list[Task], devices: Devices, listener: Listener) -> bool:
    """False if `fail_fast` ended it."""
    groups, stop, jobs = deque(in_groups(tasks)), threading.Event(), list[Job]()
    visible = devices.pool.visible_gpus
    masks = visible.split(",") if visible else [str(index) for index in range(devices.gpu_count)]
    locks = {index: DeviceLock(devices.describe(f"cuda:{index}")) for index in _alike_gpus(devices, listener)}
    chosen = sorted(locks, key=lambda index: not locks[index].is_free())[: len(groups)]

    def may_go_on() -> bool:
        return not any(job.has_failed_fast for job in jobs)

    def next_tasks() -> Iterator[Task]:
        with suppress(IndexError):
            while True:
                yield from groups.popleft()

    with ExitStack() as stack:
        for index in chosen:
            # A model that says cuda:0 must find its own GPU there.
            pool = stack.enter_context(WorkerPool(devices.pool.preloads, visible_gpus=masks[index].strip()))
            jobs.append(stack.enter_context(Job(store, sweep_id, Devices(pool), listener, stop)))
        threads = stack.enter_context(ThreadPoolExecutor(len(jobs)))
        try:
            running = [threads.submit(job.run, next_tasks(), may_go_on) for job in jobs]
            for ended in wait(running, return_when=FIRST_EXCEPTION).done:
                ended.result()
        finally:
            stop.set()
            for job in jobs:
                job.devices.pool.abort()
    return not any(job.has_failed_fast for job in jobs)
