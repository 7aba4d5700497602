"""Workers that need no fork, to test the supervisor's policies.

They stand in for the pool, so the real `WorkerFactory` and `Client` run, and every message still passes through JSON.
They have one rank and no deadline. A model that crashes, hangs, compiles or patches the clock needs real workers.
"""

import gc
import json
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.measure.failure import classify
from bench_runner.measure.measurement import measure
from bench_runner.measure.session import Session
from bench_runner.memory import host
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.store.record import Record
from bench_runner.store.rows import measured_row
from tests.harness import ROOT, VERIFIED


class Request(NamedTuple):
    worker: int  # counted from 0
    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class FakePool:
    """Its workers answer in this process. `open_session` gives a context manager of what serves one worker."""

    def __init__(self, open_session):
        self._open_session = open_session
        self.scratch_dir = Path(tempfile.mkdtemp(prefix="scratch-", dir=".")).resolve()
        self.started = 0
        self.requests = []

    def start(self, log, deadline):
        self.started += 1
        return _FakeWorker(self.started - 1, self._open_session(), self.requests)

    def context(self, device="cpu"):
        return RunContext(self, device, self.scratch_dir / "log", Deadline(None))

    def factory(self, config, benchmark="inference", device="cpu"):
        return WorkerFactory(config, benchmark, self.context(device))

    def asked(self, op):
        return [request for request in self.requests if request.op == op]

    @property
    def ops(self):
        return [request.op for request in self.requests]


class _FakeWorker:
    def __init__(self, number, session, requests):
        self.pid = os.getpid()
        self._number = number
        self._requests = requests
        self._stack = ExitStack()
        self._session = self._stack.enter_context(session)

    def send(self, message):
        self._requests.append(Request(self._number, **_through_json(message)))
        self._pending = self._requests[-1]

    def receive(self):
        _, op, args, kwargs = self._pending
        return _through_json(getattr(self._session, op)(*args, **kwargs))

    def close(self):
        self._stack.close()


def _through_json(value):
    return json.loads(json.dumps(value))


class _Script:
    def __init__(self, replies):
        self._replies = replies
        self._counts = defaultdict(int)

    def __getattr__(self, op):
        assert op in self._replies, f"The script has no reply to {op}."

        def answer(*args, **kwargs):
            reply = self._replies[op]
            if isinstance(reply, list):
                assert self._counts[op] < len(reply), f"The script has no further reply to {op}."
                reply = reply[self._counts[op]]
                self._counts[op] += 1
            if isinstance(reply, WorkerFailed):
                raise reply
            return reply(*args, **kwargs) if callable(reply) else reply

        return answer


def scripted_pool(**replies):
    """Returns a pool whose workers answer each request by its name, and fail the test on any other.

    A reply is a value, a function of the request's arguments, or a WorkerFailed to raise. A list holds one reply for
    each time that any worker is asked.
    """
    script = _Script(replies)
    return FakePool(lambda: nullcontext(script))


class _ClassifyingSession:
    """A real session, whose exceptions arrive as a worker's do."""

    def __init__(self):
        self._session = Session()

    def __getattr__(self, op):
        def answer(*args, **kwargs):
            try:
                return getattr(self._session, op)(*args, **kwargs)
            except Exception as error:
                raise WorkerFailed(*classify(error)) from error

        return answer


@contextmanager
def _real_session():
    """Afterwards, undoes what a worker does to its process."""
    from torch._inductor import config as inductor

    modules = set(sys.modules)
    with ExitStack() as undo:
        gc.freeze()  # As in the fork server. Or each collection would walk all of torch and pytest.
        undo.callback(gc.unfreeze)
        undo.enter_context(chdir("."))
        undo.enter_context(mock.patch.dict(os.environ))
        undo.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        undo.enter_context(torch.enable_grad())
        # A check of training replaces dropout.
        undo.callback(setattr, torch.nn.functional, "dropout", torch.nn.functional.dropout)
        undo.enter_context(inductor.patch(fallback_random=False))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        undo.callback(torch._C._jit_set_autocast_mode, torch._C._jit_set_autocast_mode(True))
        undo.callback(host.lift_cap)
        undo.callback(_forget_models, modules)
        yield _ClassifyingSession()


def _forget_models(earlier_modules):
    """The next worker imports the model's file anew, as a fresh process would."""
    for name in sys.modules.keys() - earlier_modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        if file.startswith((str(ROOT / "tests"), str(Path.cwd()))):
            del sys.modules[name]


def in_process_pool():
    """Returns a pool whose workers build and run real models in this process."""
    return FakePool(_real_session)


def sweep_in_process(*overrides, base=VERIFIED):
    """Measures each benchmark of each experiment in this process, and returns the rows. It stores nothing."""
    pool = in_process_pool()
    rows = []
    for position, experiment in enumerate(plan_sweep([*base, *overrides]).experiments):
        record = Record(f"test.{position}.1", experiment.signature, experiment.plain, {"device": "cpu"}, [])
        for benchmark in experiment.config.suite:
            rows.append(measured_row(record, measure(experiment.config, benchmark, pool.context())))
    return rows
