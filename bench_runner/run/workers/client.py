"""Sends typed requests to the workers that run one benchmark together: one for each rank."""

import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from bench_runner.core.columns import Figures
from bench_runner.protocol import FinalFigures, Message, Peak, Requests, SampleReply
from bench_runner.run.workers.process import Deadline, Worker, WorkerFailed
from bench_runner.status import Cause, Status

P = ParamSpec("P")
R = TypeVar("R")

_PEERS_WAIT_S = 1.0


def _slowest(replies: list[SampleReply]) -> SampleReply:
    slowest = max(replies, key=lambda reply: sum(reply["seconds"]["step"]))
    if "items" in slowest["counters"]:
        slowest["counters"]["items"] = sum(reply["counters"]["items"] for reply in replies)
    return slowest


def _largest(replies: list[Peak]) -> Peak:
    peaks = [reply["columns"]["peak_memory_bytes"] for reply in replies]
    largest = max(replies, key=lambda reply: reply["columns"]["peak_memory_bytes"] or 0)
    largest["columns"]["rank_memory_bytes"] = peaks
    return largest


def _with_any_problem(replies: list[FinalFigures]) -> FinalFigures:
    return replies[0] | {"problem": next((reply["problem"] for reply in replies if reply["problem"]), None)}


def _on_all_hosts(replies: list[Figures]) -> Figures:
    summed = ("host_memory_bytes", "loader_memory_bytes")
    return replies[0] | {name: sum(reply[name] or 0 for reply in replies) or None for name in summed}


# How the replies of several ranks become one. For any other request, the first rank speaks for all.
_MERGERS: dict[object, Callable[[list[Any]], Any]] = {
    Requests.sample: _slowest,
    Requests.memory: _largest,
    Requests.peak: _largest,
    Requests.host_memory: _on_all_hosts,
    Requests.finish: _with_any_problem,
    Requests.time_with_full_queue: lambda replies: None if None in replies else max(replies),
    Requests.parts_alone: lambda replies: {name: max(reply[name] for reply in replies) for name in replies[0]},
}


def _message(request: Callable[..., Any], *args: Any, **kwargs: Any) -> Message:
    return {"op": request.__name__, "args": args, "kwargs": kwargs}


class Client:
    """The workers of all ranks, as one. A request raises WorkerFailed if any of them fails.

    Leaving its `with` block ends the workers and all that they started.
    """

    def __init__(self, workers: Iterable[Worker], deadline: Deadline) -> None:
        self._workers: list[Worker] = []
        self._deadline = deadline
        with ExitStack() as started:
            for worker in workers:
                self._workers.append(worker)
                started.callback(worker.close)
            self._started = started.pop_all()
        self.pids = [worker.pid for worker in self._workers]

    def call(self, request: Callable[Concatenate[Requests, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Sends the request to each rank, and returns one reply for all."""
        replies = self.call_each(request, *args, **kwargs)
        if len(replies) > 1 and request in _MERGERS:
            return _MERGERS[request](replies)
        return replies[0]

    def call_each(
        self, request: Callable[Concatenate[Requests, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Sends the request to each rank, and returns each one's reply."""
        return self._exchange([_message(request, *args, **kwargs)] * len(self._workers))

    def join(self, devices: Sequence[str], meeting_file: str) -> None:
        """Makes the workers ranks of one group. `devices` are those of one machine, and ranks fill each in turn."""
        count = len(self._workers)
        meeting: str | list[str | int] = meeting_file
        if count > len(devices):
            self._workers[0].send(_message(Requests.host_ranks, count))
            meeting = [socket.gethostname(), self._workers[0].receive()]
        messages = []
        for rank in range(count):
            arguments = (rank, count, len(devices), meeting, devices[rank % len(devices)])
            messages.append(_message(Requests.join, *arguments))
        self._exchange(messages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._started.close()

    def _exchange(self, messages: Sequence[Message]) -> list[Any]:
        for worker, message in zip(self._workers, messages, strict=True):
            worker.send(message)
        if len(self._workers) == 1:
            return [self._workers[0].receive()]
        replies: dict[int, Any] = {}
        while len(replies) < len(self._workers):
            waiting = [rank for rank in range(len(self._workers)) if rank not in replies]
            for rank in self._ready(waiting, self._deadline.left_s) or waiting:
                try:
                    replies[rank] = self._workers[rank].receive()
                except WorkerFailed as failure:
                    others = [other for other in waiting if other != rank and other not in replies]
                    raise self._first_cause(rank, failure, others) from None
        return [replies[rank] for rank in sorted(replies)]

    def _ready(self, ranks: Sequence[int], seconds: float | None) -> list[int]:
        """Waits until some of these ranks have replied or died, and returns those."""
        ready = wait([end for rank in ranks for end in self._workers[rank].ends], seconds)
        return [rank for rank in ranks if any(end in ready for end in self._workers[rank].ends)]

    def _first_cause(self, rank: int, failure: WorkerFailed, others: list[int]) -> WorkerFailed:
        """The failure to report. When one rank fails, the others fail for having lost it, and may be heard first."""
        give_up = time.monotonic() + _PEERS_WAIT_S
        while others and failure.cause == Cause.LOST_PEER:
            ready = self._ready(others, max(0, give_up - time.monotonic()))
            if not ready:
                break
            others.remove(ready[0])
            try:
                self._workers[ready[0]].receive()
            except WorkerFailed as another:
                if another.cause != Cause.LOST_PEER:
                    rank = ready[0]
                    failure = another
        if failure.status == Status.TIMEOUT:
            return failure
        return WorkerFailed(failure.status, f"Rank {rank}: {failure}", failure.cause)
