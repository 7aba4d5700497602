"""A worker's main loop."""

import faulthandler
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from bench_runner import protocol
from bench_runner.measure.failure import classify
from bench_runner.measure.session import Session
from bench_runner.memory import host
from bench_runner.run.workers.host_guard import SHOW_STACK


def serve(descriptor: int) -> None:
    """Answers requests until the supervisor hangs up or one fails. A failure may have poisoned CUDA."""
    faulthandler.enable()
    faulthandler.register(SHOW_STACK)
    host.be_killed_first()
    # Python trusts cached bytecode by size and whole seconds, so it could miss a quick edit of a model.
    sys.dont_write_bytecode = True
    del sys.argv[1:]  # A script that parses its flags when it is imported must not see ours.
    connection = Connection(descriptor)
    session = Session(report=lambda text: protocol.send(connection, {"progress": text}))

    # A DataLoader raises from its handler of SIGCHLD, so at any moment, and again for each worker that dies.
    try:
        while request := _next_request(connection):
            method = getattr(session, request["op"])
            _reply(connection, {"value": method(*request["args"], **request["kwargs"])})
    except BaseException as error:  # also a model that calls sys.exit()
        host.lift_cap()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        traceback.print_exc()
        failure = classify(error)
        _reply(connection, {"status": failure.status, "error": failure.message, "cause": failure.cause})


def _next_request(connection: Connection) -> protocol.Message | None:
    """Waits for a request. None means that the supervisor has hung up."""
    try:
        return protocol.receive(connection)
    except EOFError:
        return None


def _reply(connection: Connection, reply: protocol.Message) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    protocol.send(connection, reply)
