"""Looks at files without waiting for a server that is down."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

Answer = TypeVar("Answer")

_LIMIT_S = 2.0


def answers_in_time(look: Callable[[Path], Answer], paths: Iterable[Path]) -> dict[Path, Answer | None]:
    """Returns the answers that come soon, in the paths' order. An OSError gives None."""
    answers: dict[Path, Answer | None] = {}

    def ask(path: Path) -> None:
        answer = None
        with contextlib.suppress(OSError):
            answer = look(path)
        answers[path] = answer

    threads = {path: threading.Thread(target=ask, args=[path], daemon=True) for path in paths}
    for thread in threads.values():
        thread.start()
    deadline_s = time.monotonic() + _LIMIT_S
    for thread in threads.values():
        thread.join(max(deadline_s - time.monotonic(), 0))
    return {path: answers[path] for path in threads if path in answers}
