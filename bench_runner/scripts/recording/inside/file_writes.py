"""Notices a call that writes a file. Workers repeat a call many times, and nothing holds back their writes."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from bench_runner.portable.wrapping import replace, wholly_uncompiled

_WRITES = os.O_WRONLY | os.O_RDWR
_CACHES = ("__pycache__", ".cache", "torchinductor_", ".triton", "/.copying-")  # The last is the sandbox's.
_DEVICES = ("/dev/", "/proc/", "/sys/")


class FileWrites(threading.local):
    _names: list[str] | None = None  # of this thread's present call

    def install(self, undoing: ExitStack) -> None:
        open_archive = torch.serialization._open_zipfile_writer

        def noting_archive(file: Any) -> Any:  # `torch.save` raises no audit event.
            self._note(file)
            return open_archive(file)

        @wholly_uncompiled
        def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and arguments[2] & _WRITES and not arguments[2] & os.O_EXCL:
                self._note(arguments[0])

        replace(undoing, torch.serialization, "_open_zipfile_writer", noting_archive)
        sys.addaudithook(on_audit_event)

    @contextmanager
    def noted(self) -> Iterator[list[str]]:
        """Yields a list, which gets the names of the files that this thread writes meanwhile."""
        self._names = []
        try:
            yield self._names
        finally:
            self._names = None

    def _note(self, file: object) -> None:
        if self._names is None or not isinstance(file, str | bytes | os.PathLike):
            return
        path = os.fsdecode(file)
        if not path.startswith(_DEVICES) and not any(cache in path for cache in _CACHES):
            self._names.append(Path(path).name)
