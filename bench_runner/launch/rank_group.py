"""The workers that run one benchmark together, which the supervisor can treat as one."""

import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from bench_runner.launch.workers import Deadline, Worker, WorkerFailed
from bench_runner.status import Status

_OTHERS_WAIT_S = 1.0
_ABOUT_A_PEER = ("Connection closed", "Connection reset", "gloo", "NCCL", "Broken pipe", "DistNetworkError")


class RankGroup:
    def __init__(self, workers: Sequence[Worker], devices: Sequence[str], deadline: Deadline) -> None:
        self._workers, self._devices, self._deadline = workers, devices, deadline
        self.pids = [worker.pid for worker in workers]

    def join(self, meeting: str | list[Any], neighbours: int) -> None:
        shared = {"count": len(self._workers), "neighbours": neighbours, "meeting": meeting}
        self._ask_each("join", [shared | {"rank": rank, "device": device} for rank, device in enumerate(self._devices)])

    def call_each(self, op: str, **arguments: Any) -> list[Any]:
        own = [{"device": device} if "device" in arguments else {} for device in self._devices]
        return self._ask_each(op, [arguments | more for more in own])

    def call(self, op: str, **arguments: Any) -> Any:
        """One reply for all: the slowest rank's times, the largest memory, and otherwise the first rank's."""
        replies = self.call_each(op, **arguments)
        if op == "sample":
            slowest = max(replies, key=lambda reply: sum(reply["seconds"]["step"]))
            counters = slowest["counters"]
            items = {"items": sum(reply["counters"]["items"] for reply in replies)} if "items" in counters else {}
            return slowest | {"counters": counters | items}
        if op in ("memory", "peak"):
            peaks = [reply["columns"]["peak_memory_bytes"] for reply in replies]
            largest = replies[peaks.index(max(peaks))]
            return largest | {"columns": largest["columns"] | {"rank_memory_bytes": peaks}}
        if op == "finish":
            return replies[0] | {"problem": next((reply["problem"] for reply in replies if reply["problem"]), None)}
        if op == "time_with_full_queue":
            return None if None in replies else max(replies)
        if op == "parts_alone":
            return {name: max(reply[name] for reply in replies) for name in replies[0]}
        return replies[0]

    def _ask_each(self, op: str, arguments: Sequence[dict[str, Any]]) -> list[Any]:
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send(op, **own)
        replies: dict[int, Any] = {}
        while waiting := [rank for rank in range(len(self._workers)) if rank not in replies]:
            for rank in self._ready(waiting, self._deadline.left_s) or waiting:
                try:
                    replies[rank] = self._workers[rank].receive()
                except WorkerFailed as failure:
                    raise self._first_cause(
                        rank, failure, [r for r in waiting if r != rank and r not in replies]
                    ) from None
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
        return failure if failure.status == Status.TIMEOUT else WorkerFailed(failure.status, f"Rank {rank}: {failure}")


def _is_about_a_peer(failure: WorkerFailed) -> bool:
    return failure.status == Status.ERROR and any(sign in str(failure) for sign in _ABOUT_A_PEER)
