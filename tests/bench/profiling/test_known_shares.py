"""On a real clock, each phase's share is within 5 points of the known one."""

import sys

import pytest

from bench_runner.profiling.command import profile_script
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from tests.bench.profiling import known_phases

pytestmark = pytest.mark.benchmark


@pytest.mark.parametrize("feed", ["loader", "generator"])
@pytest.mark.parametrize("wait", ["sleep", "spin"])
def test_shares(wait, feed, row):
    profile = profile_script(ScriptCommand.parse([sys.executable, known_phases.__file__, wait, feed]), 8, Listener())
    step_s = sum(profile.step_phases_s.values())
    known_ms = sum(known_phases.PHASES_MS.values())
    errors = {
        phase: abs(profile.step_phases_s[phase] / step_s - milliseconds / known_ms)
        for phase, milliseconds in known_phases.PHASES_MS.items()
    }
    worst = max(errors, key=errors.get)
    measured = f"{errors[worst] * 100:.1f} points ({worst})"
    row(f"Largest error of a share, with phases that {wait} and a {feed}", measured, "at most 5", errors[worst] <= 0.05)
