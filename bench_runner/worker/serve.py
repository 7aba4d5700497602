"""A worker's main loop."""

import faulthandler
import sys
import traceback
from multiprocessing.connection import Connection

from bench_runner.worker import protocol
from bench_runner.worker.failure import classify
from bench_runner.worker.session import Session


def serve(descriptor: int) -> None:
    """Answers requests until the supervisor hangs up or one fails. A failure may have poisoned CUDA."""
    faulthandler.enable()
    # Python trusts cached bytecode by size and whole seconds, so it could miss a quick edit of a model.
    sys.dont_write_bytecode = True
    connection = Connection(descriptor)
    session = Session()
    while True:
        try:
            request = protocol.receive(connection)
        except EOFError:
            return
        try:
            reply = {"value": getattr(session, request.pop("op"))(**request)}
        except BaseException as error:  # also a model that calls sys.exit()
            traceback.print_exc()
            status, message = classify(error)
            reply = {"status": status, "error": message}
        sys.stdout.flush()
        sys.stderr.flush()
        protocol.send(connection, reply)
        if "status" in reply:
            return
