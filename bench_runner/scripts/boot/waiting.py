"""Tells the supervisor where the script waits for input."""

import os
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

from bench_runner.scripts.boot.channel import Channel, Kind
from bench_runner.scripts.boot.stacks import describe_frame

_PATIENCE_S = 0.2


class InputWatch:
    """Sits under `sys.stdin`, through which `input`, `getpass` and pdb also read when there is no terminal."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_read = False
        raw = getattr(getattr(sys.stdin, "buffer", None), "raw", None)
        if raw is not None:
            raw.readinto = self._watched(raw.readinto)
            raw.readall = self._watched(raw.readall)

    def _watched(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def watched_read(*arguments: Any) -> Any:
            # Another thread may listen for keys while the script works.
            if threading.current_thread() is not threading.main_thread():
                return read(*arguments)
            self._wait_until_readable()
            result = read(*arguments)
            if not result and not self._has_read:
                self._channel.send(Kind.NO_INPUT, describe_frame(sys._getframe()))
            self._has_read = True
            return result

        return watched_read

    def _wait_until_readable(self) -> None:
        if not os.get_blocking(0) or any(select.select([0], [], [], _PATIENCE_S)):
            return
        self._channel.send(Kind.WAITING, describe_frame(sys._getframe()))
        try:
            select.select([0], [], [])
        finally:
            self._channel.send(Kind.READ)
