"""Where a worker's threads run during its turns, and the kernel's account of their waiting, on the real machine."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench_runner.devices.run_queue import take_timed_blocks
from bench_runner.protocol import Requests
from tests.harness import config_of, known


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs two cores of Linux")
@pytest.mark.parametrize(("free_cores", "is_held"), [(1.0, True), (1.8, False)])
def test_threads_are_held_apart_only_if_other_programs_leave_too_few_cores(pool, free_cores, is_held):
    build = {"config": config_of(*known("Scales"), "threads=2").plain(), "benchmark": "inference", "device": "cpu"}
    server = pool._server.pid
    usual_cores = os.sched_getaffinity(server)

    def allow(cores):
        os.sched_setaffinity(server, cores)
        with pool.client():  # which uses up the worker that was forked ahead
            pass

    allow({0, 1})  # This test's process may have only one.
    try:
        with pool.client() as worker:
            worker.call(Requests.mind_load, {"free_cores": free_cores, "busiest_core": 1})
            worker.call(Requests.prepare, build | {"cache_dir": str(Path.cwd())})
            worker.call(Requests.turn, [1], 1)
            masks = [os.sched_getaffinity(thread.id) for thread in psutil.Process(worker.pids[0]).threads()]
    finally:
        allow(usual_cores)
    assert (masks[0], masks.count({0})) == (({1}, 1) if is_held else ({0, 1}, 0))


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's account of waiting")
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_the_kernel_accounts_for_a_neighbour_on_the_same_core(is_asynchronous):
    def take(_):
        start, end = time.monotonic(), time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return [time.monotonic() - start]

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen(
        [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            busy.stdout.readline()
            blocks = take_timed_blocks(take, [1] * 3, len(cores), is_asynchronous)
        finally:
            busy.kill()
            os.sched_setaffinity(0, cores)
    if is_asynchronous:  # A GPU may have worked meanwhile.
        assert all(block["lost_s"] == 0 and block["doubt_s"] > 0.02 for block in blocks)
    else:
        assert min(block["seconds"][0] for block in blocks) > 0.12
        assert min(block["seconds"][0] - block["lost_s"] for block in blocks) == pytest.approx(0.1, rel=0.1)
