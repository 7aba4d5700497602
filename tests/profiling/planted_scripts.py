"""Profiles the scripts of `planted/`. Each is named for the kind of its cause, or else `healthy`."""

import sys
from pathlib import Path
from unittest import mock

from bench_runner.profiling.command import profile_script
from bench_runner.profiling.layers import roofline
from bench_runner.profiling.layers.ceilings import CeilingsError
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from tests.profiling.finding import is_planted

FOLDER = Path(__file__).with_name("planted")
NAMES = sorted(file.stem for file in FOLDER.glob("*.py") if file.stem != "parts")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def findings_of_script(name, seconds):
    launcher = TORCHRUN if name.endswith("torchrun") else []
    command = ScriptCommand.parse([sys.executable, *launcher, str(FOLDER / f"{name}.py")])
    # No finding rests on the ceilings, which take seconds to measure.
    with mock.patch.object(roofline, "measure_rates", side_effect=CeilingsError("skipped")):
        return profile_script(command, seconds, Listener()).findings


def is_right(name, findings):
    kind = name.partition("__")[0]
    if kind == "healthy":
        return not findings
    return bool(findings) and findings[0].kind == kind and is_planted(findings[0])
