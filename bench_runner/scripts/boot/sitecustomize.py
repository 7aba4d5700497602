"""Starts the agent in a script's process."""

import atexit
import importlib
import json
import os
import sys
import time
from pathlib import Path


class _Context:
    def __init__(self, request):
        self.options = request["options"]
        self.folder = Path(request["folder"])
        self.launched_s = request["launched_s"]
        self._seconds = request["seconds"]
        self._due_s = float("inf")

    def note_call(self):
        self._due_s = min(self._due_s, time.monotonic() + self._seconds)

    def is_due(self):
        return time.monotonic() >= self._due_s

    def finish(self):
        result = self.agent.finish()
        if result is not None:
            (self.folder / f"result-{os.getpid()}.json").write_text(json.dumps(result))

    def stop(self):
        self.finish()
        (self.folder / "stopped").touch()
        sys.stdout.flush()
        os._exit(0)


_request = json.loads(os.environ["BENCH_RUNNER_AGENT"])
_module, _name = _request["agent"].split(":")
_context = _Context(_request)
_context.agent = getattr(importlib.import_module(_module), _name)(_context)
atexit.register(_context.finish)
