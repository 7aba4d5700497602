"""The agent that records. It needs bench-runner's release of Python, since pickled code is bytecode."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from bench_runner.scripts.agent import Agent, AgentContext
from bench_runner.scripts.recording.inside.training_watch import TrainingWatch


class RecordingAgent(Agent):
    def __init__(self, context: AgentContext) -> None:
        super().__init__(context)
        self._watch = None
        if context.options["refuses_training"]:
            self._watch = TrainingWatch(context)
        self._obstacle = _prepare_environment(context.options)
        if self._obstacle:
            context.note_call()
            return

        from bench_runner.scripts.recording.inside.recorder import Recorder

        self._recorder = Recorder(context)

    def finish(self) -> Any:
        startup_s = self._watch and self._watch.training_startup_s()
        if startup_s:
            return {"training_startup_s": startup_s}
        if self._obstacle:
            return {"python": sys.executable, "obstacle": self._obstacle}
        return {"python": sys.executable, "obstacle": None, **self._recorder.report()}

    def detach(self) -> None:
        if not self._obstacle:
            self._recorder.detach()
        if self._watch:
            self._watch.detach()


def _prepare_environment(options: dict[str, Any]) -> str | None:
    """Lends the script our cloudpickle if it has none. Returns why it cannot be recorded, if it cannot."""
    release = "{}.{}".format(*sys.version_info)
    if release != options["python_release"]:
        return f"it is Python {release}, and bench-runner runs on {options['python_release']}"
    if importlib.util.find_spec("numpy") is None:
        return "it has no NumPy"
    if importlib.util.find_spec("cloudpickle") is None:
        spec = importlib.util.spec_from_file_location("cloudpickle", Path(options["cloudpickle"]))
        assert spec is not None and spec.loader is not None
        sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["cloudpickle"])
    return None
