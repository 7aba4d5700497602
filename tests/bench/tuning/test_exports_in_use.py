"""One `tune` command for each of three models. Its folder then runs in a fresh environment, beside its rivals.

SONG names an audio file at 44.1 kHz. EXPORTS names a folder that keeps the exports, and has them used again.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import venv
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy
import pytest

from bench_runner.core import units
from bench_runner.portable.usage_statistics import switch_off_usage_statistics
from tests import real_samples
from tests.harness import ROOT
from tests.in_process import built

pytestmark = pytest.mark.benchmark

PROGRAM, BY_HAND = Path(__file__).with_name("in_a_program.py"), ROOT / "tests/bench/runtimes/by_hand.py"
RESNET = ["model=hf", f"model.name={real_samples.RESNET}", "data=image_folder", "data.path=photographs"]


@pytest.fixture
def tuned(start, row):
    def run(name, *words):
        """The folder, its claim, and a Python that has only its requirements."""
        switch_off_usage_statistics()
        folder, began = Path(os.environ.get("EXPORTS", "."), name).absolute(), time.monotonic()
        if not folder.exists():
            command = start("tune", *words, "--budget=10min", "--out", str(folder))
            said = command.communicate()
            assert command.returncode == 0, said
            Path(f"{folder}.txt").write_text("".join(said))
            spent_s = time.monotonic() - began
            row(f"{name}: the command", units.clock(spent_s), "10:00", spent_s <= 600)
        venv.create("fresh", with_pip=True)
        python = str(Path("fresh/bin/python").absolute())
        for wanted in ([f"torch=={version('torch').partition('+')[0]}"], ["-r", folder / "requirements.txt"]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        claim = json.loads((folder / "export.json").read_text())["measured"]
        error = figures(python, "loss", folder)["relative_error"]
        text = f"{error:.1e}, claimed {claim['relative_error']:.1e}"
        row(f"{name}: relative error", text, "the claim", error <= 1.1 * claim["relative_error"] + 1e-6)
        return folder, claim, python

    return run


def figures(python, name, folder):
    return json.loads(subprocess.check_output([python, "-I", PROGRAM, name, folder]))


def times_in_turns(commands, rounds, steps):
    """Of a step, for each program and round."""
    with ExitStack() as stack:
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": stack.enter_context(Path("log").open("w")),
        }
        live = {name: stack.enter_context(subprocess.Popen(own, text=True, **pipes)) for name, own in commands.items()}

        def turn(name):
            print(steps, file=live[name].stdin, flush=True)
            answer = live[name].stdout.readline()
            assert answer, Path("log").read_text()[-3000:]
            time.sleep(0.05)
            return float(answer)

        return [{name: turn(name) for name in list(live)[:: (-1) ** number]} for number in range(rounds + 1)][1:]


def report(row, name, claim, rounds, items=()):
    for rival in (rival for rival in rounds[0] if rival != "eager"):
        gain = statistics.median(own["eager"] / own[rival] for own in rounds) * dict(items).get(rival, 1)
        if rival == "export":
            text = f"{gain:.2f}x, claimed {claim['speedup']:.2f}x"
            row(f"{name}: the export against eager", text, "within 10%", abs(gain / claim["speedup"] - 1) <= 0.1)
        else:
            row(f"{name}: {rival} against eager", f"{gain:.2f}x")


def programs(python, folder, *rivals):
    return {"export": [python, "-I", PROGRAM, "export", folder]} | {
        name: [sys.executable, PROGRAM, name, folder] for name in ("eager", *rivals)
    }


def test_resnet_50(tuned, row, on_hub):
    on_hub(real_samples.RESNET)
    real_samples.write_photographs("photographs")
    folder, claim, python = tuned("ResNet-50", *RESNET, "--min-agreement=80%")
    eager = built("inference", *RESNET)
    numpy.save("photographs.npy", numpy.stack([x for (x,) in eager.samples.batches("calibration", eager.inputs)[0]]))
    commands = programs(python, folder, "torch.compile")
    commands["optimum-intel in int8"] = [
        ROOT / ".venv-intel/bin/python",
        BY_HAND,
        "optimum-intel int8",
        str(claim["threads"]),
    ]
    batch_size = json.loads((folder / "export.json").read_text())["config"]["batch_size"]
    report(row, "ResNet-50", claim, times_in_turns(commands, 20, 5), {"optimum-intel in int8": 1 / batch_size})


def test_minilm(tuned, row, on_hub):
    on_hub(real_samples.MINILM)
    folder, claim, python = tuned("MiniLM", *real_samples.on_sentences(), "--max-error=1e-2")
    report(row, "MiniLM", claim, times_in_turns(programs(python, folder, "torch.compile"), 20, 5))


def test_htdemucs(tuned, row):
    if not (song := os.environ.get("SONG")):
        pytest.skip("needs a song in SONG")
    folder, claim, python = tuned(
        "HTDemucs", "model=htdemucs", "suite=track", f"suite.track.file={song}", "--min-snr=40dB", "--untrained"
    )
    seconds = figures(python, "tracks", folder)
    row("HTDemucs: tracks of 0.1 s, 3.4 s and 4 min", ", ".join(map(units.seconds, seconds.values())))
    report(row, "HTDemucs", claim, times_in_turns(programs(python, folder, "apply_model"), 1, 1))
