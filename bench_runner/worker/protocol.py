"""How a supervisor and its workers talk: one JSON object a message. This module imports no torch.

A request is `{"op": NAME, ...arguments}`, where NAME is a method of `Session`. The reply is
`{"value": ...}`, or `{"status": ..., "error": ...}` after which the worker exits.
"""

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    """Raises EOFError once the other side is gone."""
    try:
        message: Message = json.loads(connection.recv_bytes())
    except OSError:
        raise EOFError from None
    return message
