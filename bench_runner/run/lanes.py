"""Shares a sweep out among this machine's GPUs: one job on each, which takes the next group when it is free."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial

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
    """Runs the tasks that take any one GPU side by side, and then the others one at a time."""
    new_job = partial(Job, store=store, sweep_id=sweep_id, listener=listener, code=code)
    single_rank = [task for task in tasks if task.experiment.config.world_size == 1]
    on_any_gpu = [task for task in single_rank if task.experiment.config.device in ANY_GPU and devices.gpu_count > 1]
    if on_any_gpu and not _run_on_all_gpus(on_any_gpu, devices, new_job, listener):
        return
    shared_out = {task.position for task in on_any_gpu}
    rest = [task for task in tasks if task.position not in shared_out]
    with (
        avoiding_busy_gpus(devices, [task.experiment.config for task in rest], listener.note) as chosen,
        new_job(devices=chosen) as job,
    ):
        job.run(rest)


def _run_on_all_gpus(tasks: list[Task], devices: Devices, new_job: Callable[..., Job], listener: Listener) -> bool:
    """Runs a job on each free GPU, in a thread each. Returns False if `fail_fast` ended them."""
    groups = deque(in_groups(tasks))
    stop = threading.Event()
    jobs: list[Job] = []
    chosen = free_gpus(devices, listener.note)[: len(groups)]

    def may_go_on() -> bool:
        return not any(job.has_failed_fast for job in jobs)

    def next_tasks() -> Iterator[Task]:
        with suppress(IndexError):
            while True:
                yield from groups.popleft()

    with ExitStack() as stack:
        for index in chosen:
            gpu = stack.enter_context(seeing_only(devices, [index]))
            jobs.append(stack.enter_context(new_job(devices=gpu, stop=stop)))
        threads = stack.enter_context(ThreadPoolExecutor(len(jobs)))
        try:
            running = [threads.submit(job.run, next_tasks(), may_go_on) for job in jobs]
            for ended in wait(running, return_when=FIRST_EXCEPTION).done:
                ended.result()
        finally:
            stop.set()
            for job in jobs:
                job.devices.pool.abort()
    return may_go_on()
