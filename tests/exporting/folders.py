"""Uses an export as its user would: in a process that has neither bench-runner nor the model's source."""

import os
import subprocess
import sys
from textwrap import dedent

BRIEFLY = ["timing.processes=1", "timing.warmup=1", "timing.iterations=2"]
_START = """
import sys, warnings
sys.modules["bench_runner"] = sys.modules["tests"] = None
sys.path.insert(0, {folder!r})
import pytest, torch
import model
warnings.filterwarnings("error", "The export was built")
def error(ours, theirs):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
    return float((ours - theirs).detach().norm() / theirs.detach().norm())
def original():
    return model.storage.read(model.HERE / "original.pt")
"""


def python(*words, code=0):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    # `make test-gpu` keeps packages in a folder on this path.
    paths = [path for path in environment.pop("PYTHONPATH", "").split(os.pathsep) if path.endswith(".venv-gpu")]
    environment |= {"PYTHONPATH": paths[0]} if paths else {}
    done = subprocess.run([sys.executable, "-Ps", *words], capture_output=True, text=True, env=environment)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def alone(code, folder="out"):
    return python("-c", _START.format(folder=folder) + dedent(code))
