"""Sends typed requests to the workers that run one benchmark together: one for each rank."""

import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from bench_runner.core.columns import Figures
from bench_runner.protocol import FinalFigures, Message, Peak, Requests, SampleReply
from bench_runner.run.workers.process import Deadline, Worker, WorkerFailed
from bench_runner.status import Cause, Status

P = ParamSpec("P")
R = TypeVar("R")

_OTHERS_WAIT_S = 1.0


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
    """Leaving it ends its workers and all that they started. A request raises WorkerFailed if any of them fails."""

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
        """One reply for all ranks."""
        replies = self.call_each(request, *args, **kwargs)
        return _MERGERS[request](replies) if len(replies) > 1 and request in _MERGERS else replies[0]

    def call_each(
        self, request: Callable[Concatenate[Requests, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        return self._exchange([_message(request, *args, **kwargs)] * len(self._workers))

    def join(self, devices: Sequence[str], meeting_file: str) -> None:
        """Makes them ranks. `devices` are those of one machine, and the ranks fill the machines in turn."""
        count, meeting = len(self._workers), cast(str | list[str | int], meeting_file)
        if count > len(devices):
            self._workers[0].send(_message(Requests.host_ranks, count))
            meeting = [socket.gethostname(), self._workers[0].receive()]
        own = [(rank, count, len(devices), meeting, devices[rank % len(devices)]) for rank in range(count)]
        self._exchange([_message(Requests.join, *arguments) for arguments in own])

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
        while waiting := [rank for rank in range(len(self._workers)) if rank not in replies]:
            for rank in self._ready(waiting, self._deadline.left_s) or waiting:
                try:
                    replies[rank] = self._workers[rank].receive()
                except WorkerFailed as failure:
                    others = [other for other in waiting if other != rank and other not in replies]
                    raise self._first_cause(rank, failure, others) from None
        return [replies[rank] for rank in sorted(replies)]

    def _ready(self, ranks: Sequence[int], seconds: float | None) -> list[int]:
        ready = wait([end for rank in ranks for end in self._workers[rank].ends], seconds)
        return [rank for rank in ranks if any(end in ready for end in self._workers[rank].ends)]

    def _first_cause(self, rank: int, failure: WorkerFailed, others: list[int]) -> WorkerFailed:
        """When one rank fails, the others fail for having lost it, and one of them may be heard first."""
        give_up = time.monotonic() + _OTHERS_WAIT_S
        while (
            others and _is_about_a_peer(failure) and (ready := self._ready(others, max(0, give_up - time.monotonic())))
        ):
            others.remove(ready[0])
            try:
                self._workers[ready[0]].receive()
            except WorkerFailed as another:
                rank, failure = (rank, failure) if _is_about_a_peer(another) else (ready[0], another)
        if failure.status == Status.TIMEOUT:
            return failure
        return WorkerFailed(failure.status, f"Rank {rank}: {failure}", failure.cause)


def _is_about_a_peer(failure: WorkerFailed) -> bool:
    return failure.cause == Cause.LOST_PEER
