"""The gate and `bisect` as whole commands, with their default timing and threads. Each takes about 15 minutes."""

import json
import os
import random
import re
import statistics
import time
from pathlib import Path

import pytest

from tests.bench.accuracy.neighbour import neighbour
from tests.harness import write
from tests.repository import commit

pytestmark = pytest.mark.benchmark

TRIALS = int(os.environ.get("TRIALS", 40))
SOURCE = (Path(__file__).parent / "convolutions.py").read_text()
MODEL = ["device=cpu", "model=custom", "model.target=net.py:Convolutions", "model.input=[1,16,8,8]", "suite=inference"]


def commit_with(extra_percent):
    write("net.py", SOURCE.replace("100 + extra", str(100 + extra_percent)))
    return commit()


@pytest.fixture
def command(start):
    def run(*words):
        began = time.monotonic()
        out, err = (process := start(*words)).communicate()
        print(
            process.returncode,
            f"{time.monotonic() - began:.0f} s",
            *re.findall(r'"ratio(?:_low|_high)?": ([\d.]{5})', out)[:3],
            flush=True,
        )
        assert process.returncode in (0, 1, 3) and "Traceback" not in err, err
        return process.returncode, out, time.monotonic() - began

    commit_with(0)
    run(*MODEL, "+model.kwargs.extra=0", "timing.processes=1", "name=gate")
    return run


def test_eight_percent_fails_a_gate_beside_a_neighbour(command, row):
    commit_with(8)
    gate = ["compare", "gate", "--live", "--a-ref=HEAD~1", "--b-ref=HEAD", "--fail-above=5%", "--require-verdict"]
    with neighbour(True):
        runs = [command(*gate, "--format=json") for _ in range(TRIALS // 2)]
    caught, seconds = sum(code == 1 and s <= 60 for code, _, s in runs), [s for _, _, s in runs]
    ratios = [json.loads(out)[0]["ratio"] for _, out, _ in runs]
    text = (
        f"{caught} of {len(runs)}, exit codes {sorted(code for code, _, _ in runs)}; ratios {min(ratios):.3f} to "
        f"{max(ratios):.3f}; median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
    )
    row("8% fails a 5% gate beside a busy neighbour, within 60 s", text, "95%", caught >= 0.95 * len(runs))


def test_five_percent_is_bisected_among_thirty_commits(command, row):
    chance, found, seconds = random.Random(0), 0, []
    for _ in range(TRIALS // 4):
        good, first_bad = commit_with(0), chance.randrange(30)
        commits = [commit_with(5 * (number >= first_bad)) for number in range(30)]
        _, out, took_s = command("bisect", "gate", good, "HEAD", "--format=json")
        found += json.loads(out)["commit"] == commits[first_bad]
        seconds.append(took_s)
    text = f"{found} of {len(seconds)}; median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
    row("A 5% regression bisected among 30 commits", text, "90%", found >= 0.9 * len(seconds))
