"""Runs scripts with an agent that counts their calls.

Most tests of a run need only that some `torch` is imported, and a stand-in saves each of their processes two seconds.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.running import RunOptions, run_script

AGENT = """
import os, time
import torch
from bench_runner.scripts.agent import Agent

is_reporting = False

class Counter(Agent):
    def __init__(self, context):
        super().__init__(context)
        self.calls = 0
        self.original = torch.nn.Module.__call__

        def call(module, *args):
            context.note_call()
            if context.is_due() or self.calls == context.options.get("most_calls"):
                context.stop()
            self.calls += 1
            return self.original(module, *args)

        torch.nn.Module.__call__ = call

    def detach(self):
        torch.nn.Module.__call__ = self.original

    def finish(self):
        global is_reporting
        is_reporting = True
        time.sleep(self.context.options.get("finish_s", 0))
        assert not self.context.options.get("is_faulty"), "the agent's own fault"
        return {"calls": self.calls, "rank": os.environ.get("RANK"), "launched_s": self.context.launched_s}
"""
STAND_IN = """
class nn:
    class Module:
        def __call__(self, value=None):
            return value
    Identity = Module

class Tensor:
    pass

def manual_seed(seed):
    print("torch's seed is", seed)
"""
PRELUDE = "import os, sys, time, torch; model = torch.nn.Identity()\n"


class Notes(Listener):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def write(name, text):
    file = Path(name).absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(dedent(text))
    return file


def prepare(monkeypatch, is_torch_real=False):
    """Puts the agent on PYTHONPATH, and this Python on PATH."""
    library = write("library/counter.py", AGENT).parent
    if not is_torch_real:
        write("library/torch.py", STAND_IN)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(library), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def write_script(body):
    """Writes script.py, whose second line is the body's first, and which has a `model`."""
    return write("script.py", PRELUDE + dedent(body).lstrip("\n"))


@contextmanager
def running(*words, seconds=60, listener=None, seed=None, **agent_options):
    command = ScriptCommand.parse(words or ["python", "script.py"])
    options = RunOptions(agent="counter:Counter", agent_options=agent_options, seconds=seconds, seed=seed)
    with run_script(command, options, listener or Listener()) as run:
        yield run


def printed_by(*words, **options):
    with running(*words, **options) as run:
        return run.stdout.read_text()
