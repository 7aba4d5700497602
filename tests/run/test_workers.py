import signal
import socket
import sys
import threading

import psutil
import pytest

from bench_runner.protocol import Requests
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline
from tests.harness import is_running, wait_until, write

# As torch does once the GPUs have been counted by CUDA itself.
COUNTS_GPUS = """
import os, torch
counted_in = os.getpid()
torch.cuda._is_in_bad_fork = lambda: os.getpid() != counted_in
"""


def is_spawned(pool):
    with pool.client(None, Deadline(None)) as worker:
        worker.call(Requests.accelerators)
        return "fork_server" not in " ".join(psutil.Process(worker.pids[0]).cmdline())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"visible_gpus": "MIG-4d1f0c3a"}, {"preloads": ["counts_gpus"]}], ids=["mig", "counted_on_import"]
)
def test_workers_are_spawned_where_a_fork_could_not_use_cuda(pool, monkeypatch, tmp_path, options):
    assert not is_spawned(pool)
    write("counts_gpus.py", COUNTS_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with WorkerPool(**options) as other_pool:
        assert is_spawned(other_pool)


@pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned")
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_next_worker_is_forked_ahead_and_killing_it_costs_nothing(pool, is_killed):
    with pool.client(None, Deadline(None)) as first:
        server = psutil.Process(first.pids[0]).parent()
        assert [child.pid for child in server.children()] == first.pids  # None is forked beside a measurement.
    wait_until(server.children)
    (spare,) = server.children()
    if is_killed:
        spare.kill()
        wait_until(lambda: not is_running(spare.pid))
    with pool.client(None, Deadline(None)) as second:
        assert second.call(Requests.describe, "cpu")["device"] == "cpu"
        assert (second.pids == [spare.pid]) != is_killed


def test_descriptors_stay_open_until_the_server_has_them(pool):
    with pool.client(None, Deadline(None)) as worker:
        server = psutil.Process(worker.pids[0]).parent()
    channel, their_channel = socket.socketpair()
    lifeline, their_lifeline = socket.socketpair()
    handing = threading.Thread(target=pool.hand_over, args=(their_channel, their_lifeline, None))
    with channel, their_channel, lifeline, their_lifeline:
        server.send_signal(signal.SIGSTOP)
        try:
            handing.start()
            handing.join(0.3)
            assert handing.is_alive()
        finally:
            server.send_signal(signal.SIGCONT)
        handing.join()
        assert psutil.Process(int.from_bytes(lifeline.recv(4, socket.MSG_DONTWAIT))).ppid() == server.pid
