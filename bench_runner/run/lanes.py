"""Shares a sweep out among this machine's GPUs: one job on each, which takes the next group when it is free."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from bench_runner.run.free_gpus import ANY_GPU, avoiding_busy_gpus, free_gpus, seeing_only
from bench_runner.run.job import Job
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.store.snapshots.version import CodeVersion
from bench_runner.store.store import Store
from bench_runner.store.task import Task, in_groups


def run_tasks(
    store: Store, sweep_id: str, tasks: Sequence[Task], devices: Devices, listener: Listener, code: CodeVersion
) -> None:
    """Experiments that name their device, take several or take the CPU run one at a time after the others."""
    single = [task for task in tasks if task.experiment.config.world_size == 1]
    free = [task for task in single if task.experiment.config.device in ANY_GPU and devices.gpu_count > 1]
    if free and not _run_on_all_gpus(store, sweep_id, free, devices, listener, code):
        return
    shared_out = {task.position for task in free}
    rest = [task for task in tasks if task.position not in shared_out]
    with (
        avoiding_busy_gpus(devices, [task.experiment.config for task in rest], listener.note) as chosen,
        Job(store, sweep_id, chosen, listener, code) as job,
    ):
        job.run(rest)


def _run_on_all_gpus(
    store: Store, sweep_id: str, tasks: list[Task], devices: Devices, listener: Listener, code: CodeVersion
) -> bool:
    """False if `fail_fast` ended it."""
    groups, stop, jobs = deque(in_groups(tasks)), threading.Event(), list[Job]()
    chosen = free_gpus(devices, listener.note)[: len(groups)]

    def may_go_on() -> bool:
        return not any(job.has_failed_fast for job in jobs)

    def next_tasks() -> Iterator[Task]:
        with suppress(IndexError):
            while True:
                yield from groups.popleft()

    with ExitStack() as stack:
        for index in chosen:
            own = stack.enter_context(seeing_only(devices, [index]))
            jobs.append(stack.enter_context(Job(store, sweep_id, own, listener, code, stop)))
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
