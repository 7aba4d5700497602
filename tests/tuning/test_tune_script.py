"""`tune` on an unedited script, from its recording to run.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.tuning.script.runs import ExportFails, RunLimits, measure_script
from tests.harness import write

TWO_MODULES = """
import sys, time, torch

class Waiting(torch.nn.Linear):
    def forward(self, x):
        time.sleep(self.in_features / 1000)  # which a trace leaves out
        return super().forward(x).tanh()

class Head(Waiting):
    pass

class Body(Waiting):
    pass

torch.manual_seed(0)
head, body = Head(6, 3).eval(), Body(12, 6).eval()
torch.manual_seed(int(sys.argv[1]))
with open("scores.txt", "w") as file, torch.no_grad():
    for _ in range(24):
        print(*head(body(torch.randn(2, 12))).flatten().tolist(), file=file)
"""
ENDLESS = """
import time, torch
net = torch.nn.Linear(2, 2)
while True:
    net(torch.ones(2))
    time.sleep(0.01)
"""
LIMITS = RunLimits(seconds=0.2, startup_s=60, total_s=0)


@pytest.mark.slow
def test_each_module_gets_its_setting_and_the_script_its_claim(cli, monkeypatch):
    monkeypatch.setattr("bench_runner.tuning.script.runs.MOST_PAIRS", 2)
    write("infer.py", TWO_MODULES)
    write("scores.txt", "mine")
    timing = ["timing.processes=3", "timing.iterations=3", "timing.warmup=1", "threads=1"]
    words = ["optimize=default,jit", *timing, "--budget", "10min", "--out", "fast", "--format", "json"]
    answer = json.loads(cli("tune", *words, "--", sys.executable, "infer.py", "1").out)
    assert [(module["name"], module["best"]["optimize"]) for module in answer["modules"]] == [
        ("Body", "jit"),
        ("Head", "jit"),
    ]
    claim = answer["script"]
    assert (claim["has_finished"], claim["calls"], claim["fast_calls"]) == (True, 48, 48)
    assert [(output["name"], output["is_same"]) for output in claim["outputs"]] == [("scores.txt", True)]
    assert f"{claim['speedup']:.2f}x" in Path("fast/README.md").read_text()
    assert Path("scores.txt").read_text() == "mine"

    scores = []
    for runner in ([], ["fast/run.py"]):
        subprocess.run([sys.executable, *runner, "infer.py", "2"], check=True)
        scores.append(list(map(float, Path("scores.txt").read_text().split())))
    assert scores[1] == pytest.approx(scores[0], abs=1e-6)


@pytest.mark.slow
def test_where_nothing_is_faster_run_py_leaves_the_script_as_it_is(cli):
    write("infer.py", "import torch\ntorch.manual_seed(0)\ntorch.nn.Linear(4, 4).eval()(torch.randn(2, 4))")
    timing = ["timing.processes=1", "timing.iterations=3", "timing.warmup=1", "threads=1"]
    cli("tune", "optimize=default", "precision=fp32", *timing, "--out", "fast", "--", sys.executable, "infer.py")
    code = "import sys; assert not hasattr(sys, '_export_run')"
    subprocess.run([sys.executable, "fast/run.py", "-c", code], check=True)


@pytest.mark.slow
def test_a_script_that_never_ends_is_timed_to_the_same_call_on_both_sides(monkeypatch):
    monkeypatch.setattr("bench_runner.tuning.script.runs.MOST_PAIRS", 2)
    write("serve.py", ENDLESS)
    write("run.py", "import runpy, sys\nrunpy.run_path(sys.argv[1])\n")
    claim = measure_script(ScriptCommand.parse([sys.executable, "serve.py"]), Path("run.py"), LIMITS, Listener())
    assert (claim.has_finished, claim.pairs, claim.fast_calls, claim.outputs) == (False, 2, 0, [])
    assert 2 <= claim.calls <= 22


def test_a_script_that_fails_only_with_the_export_is_told_apart():
    write("serve.py", ENDLESS)
    write("run.py", "raise ValueError('a broken export')\n")
    with pytest.raises(ExportFails, match="a broken export"):
        measure_script(ScriptCommand.parse([sys.executable, "serve.py"]), Path("run.py"), LIMITS, Listener())


@pytest.mark.parametrize(
    "words",
    [["model=resnet18"], ["optimise=jit"], ["suite=track"], ["--out", "taken"], ["precision=fp99"]],
    ids=" ".join,
)
def test_a_wrong_command_is_refused_before_the_script_runs(cli, monkeypatch, words):
    monkeypatch.setattr("bench_runner.tuning.script.plan.record_script", lambda *_, **__: pytest.fail("It ran."))
    write("infer.py", TWO_MODULES)
    write("taken/mine.txt", "")
    cli("tune", *words, "--", sys.executable, "infer.py", code=2)
