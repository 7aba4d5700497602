"""Lets a job's first node start workers on its other nodes.

Each other node runs an agent with a fork server of its own. For a worker, the agent opens two connections to the
supervisor and hands them to that server, so that it is then served and ended exactly as a local worker is.
"""

import hmac
import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from bench_runner import protocol
from bench_runner.core.atomic import replacing
from bench_runner.core.errors import BenchError
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, Worker, WorkerFailed
from bench_runner.status import Status
from bench_runner.store.json_files import names_in
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.unpacked import UnpackedSnapshot

_MEET_WAIT_S = 300
_GREETING_WAIT_S = 5
_KEY_BYTES = 32


class _KeyedListener:
    """A socket that accepts only connections that start with the job's key, which no other user can read."""

    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self._listener = listener
        self._key = key

    def accept(self) -> socket.socket:
        give_up = time.monotonic() + _MEET_WAIT_S
        while (left_s := give_up - time.monotonic()) > 0:
            self._listener.settimeout(left_s)
            with suppress(OSError):
                connection = self._listener.accept()[0]
                connection.settimeout(_GREETING_WAIT_S)
                if hmac.compare_digest(connection.recv(_KEY_BYTES, socket.MSG_WAITALL), self._key):
                    connection.settimeout(None)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return connection
                connection.close()
        raise BenchError("Another node of this job did not connect. Can the nodes reach each other by host name?")


class OtherNode:
    """The first node's connection to the agent of another node."""

    def __init__(self, listener: _KeyedListener) -> None:
        self._listener = listener
        self._control = Connection(listener.accept().detach())
        greeting = protocol.receive(self._control)
        self.number: int = greeting["number"]
        self.name: str = greeting["name"]

    def start(self, log: Path, deadline: Deadline, cache_dir: str, unpacked: UnpackedSnapshot | None) -> Worker:
        code = {"snapshot": str(unpacked.snapshot.path), "top": str(unpacked.top)} if unpacked else None
        try:
            protocol.send(self._control, {"log": str(log), "cache_dir": cache_dir, "code": code})
            protocol.receive(self._control)
        except (OSError, EOFError):
            raise WorkerFailed(Status.CRASHED, f"The job's part on {self.name} has ended. Its log says why.") from None
        channel = self._listener.accept()
        lifeline = self._listener.accept()
        return Worker(Connection(channel.detach()), lifeline, deadline)

    def close(self) -> None:
        self._control.close()


@contextmanager
def other_nodes(address_file: Path, count: int) -> Iterator[list[OtherNode]]:
    """Publishes this node's address, and yields the job's `count` other nodes once they have connected."""
    if not count:
        yield []
        return
    key = secrets.token_bytes(_KEY_BYTES)
    host = socket.gethostname()
    with socket.create_server(("", 0)) as listener, ExitStack() as stack:
        with replacing(address_file) as temporary:
            temporary.touch(0o600)
            temporary.write_text(json.dumps({"host": host, "port": listener.getsockname()[1], "key": key.hex()}))
        stack.callback(address_file.unlink, missing_ok=True)
        nodes = [OtherNode(_KeyedListener(listener, key)) for _ in range(count)]
        for node in nodes:
            stack.callback(node.close)
        yield sorted(nodes, key=lambda node: node.number)


def serve_first_node(address_file: Path, pool: WorkerPool, is_over: Callable[[], bool]) -> None:
    """Runs the agent. It returns once the first node has hung up, or has ended without needing it."""
    give_up = time.monotonic() + _MEET_WAIT_S
    while address_file.name not in names_in(address_file.parent):
        if is_over() or time.monotonic() > give_up:
            return
        time.sleep(0.2)
    address = json.loads(address_file.read_text())

    def connect() -> socket.socket:
        connection = socket.create_connection((address["host"], address["port"]))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(bytes.fromhex(address["key"]))
        return connection

    with Connection(connect().detach()) as control, ExitStack() as made, suppress(EOFError):
        protocol.send(control, {"number": int(os.environ["SLURM_NODEID"]), "name": os.environ["SLURMD_NODENAME"]})
        while True:
            request = protocol.receive(control)
            # The first node's temporary folders, by the same names, so that one config serves all ranks.
            _make_folder(Path(request["cache_dir"]), made)
            code = request["code"]
            if code and _make_folder(Path(code["top"]), made):
                snapshot_file = Path(code["snapshot"])
                UnpackedSnapshot(Snapshot.load(snapshot_file.parent, snapshot_file.stem), Path(code["top"]))
            pool.wait_until_ready()
            protocol.send(control, {})
            with connect() as channel, connect() as lifeline:
                pool.hand_over(channel, lifeline, Path(request["log"]))


def _make_folder(path: Path, made: ExitStack) -> bool:
    """Makes a folder that `made` removes again. False if it exists, as where the nodes share temporary files."""
    if path.exists():
        return False
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    for folder in reversed(missing):
        folder.mkdir(0o700, exist_ok=True)
        made.callback(shutil.rmtree, folder, ignore_errors=True)
    return True
