"""`profile` and `tune` on seven unedited programs, each with one command. Then `run.py` runs them on unseen input.

A program's time is that of its whole process. MSST_CLONE and EXAMPLES_CLONE name clones of MSST and pytorch/examples.
EXPORTS names a folder that keeps what was built, to be used again.
"""

import hashlib
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import soundfile

from bench_runner.core import units
from tests.bench.scripts import users_folder
from tests.bench.scripts.users_folder import INFERRING, TRAINING

pytestmark = pytest.mark.benchmark

CLONES = [Path(os.environ.get(name, "unset")).absolute() for name in ("MSST_CLONE", "EXAMPLES_CLONE")]
PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
BUDGETS = {"pipeline": "6min", "sentence-transformers": "6min", "Demucs": "9min", "MSST": "6min"}
RESULTS = {"pipeline": "labels.csv", "sentence-transformers": "vectors.npy", "Demucs": "separated", "MSST": "stems"}
PAIRS = 3


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    if not all(clone.is_dir() for clone in CLONES):
        pytest.skip("set MSST_CLONE and EXAMPLES_CLONE")
    folder = Path(os.environ.get("EXPORTS") or tmp_path_factory.mktemp("scripts")).absolute()
    folder.mkdir(exist_ok=True)
    if not (folder / "user").exists():
        users_folder.write(folder / "user", *CLONES, lines=400, song_s=30)
    return folder


@pytest.fixture
def answer_of(start, kept):
    def run(name, words, script):
        """The JSON of a command in the user's folder, whose files must stay as they are."""
        file = kept / f"{words[0]} {name}.json"
        if not file.exists():
            before = files_in(kept / "user")
            began = time.monotonic()
            words = [*words, f"output_dir={kept / 'store'}", "--format", "json", "--", *shlex.split(script)]
            with file.with_suffix(".log").open("w") as log:
                command = start(*words, cwd=kept / "user", env=PATH, stdin=subprocess.DEVNULL, stderr=log)
                out, _ = command.communicate()
            assert command.returncode == 0, file.with_suffix(".log").read_text()
            assert files_in(kept / "user") == before
            file.write_text(json.dumps(json.loads(out) | {"command_s": time.monotonic() - began}))
        return json.loads(file.read_text())

    return run


def files_in(folder):
    return {
        path: path.is_file() and (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("name", [*INFERRING, *TRAINING])
def test_profile_explains_it(answer_of, row, name):
    profile = answer_of(name, ["profile", "--seconds", "15"], (INFERRING | TRAINING)[name].format("seen"))
    phases = profile["step_phases_s"]
    step_s = sum(phases.values())
    shares = ", ".join(f"{phase} {time_s / step_s:.0%}" for phase, time_s in phases.items() if time_s > 0.01 * step_s)
    findings = ", ".join(f"{finding['kind']} {finding['share']:.0%}" for finding in profile["findings"])
    row(f"{name}: a step", f"{units.seconds(step_s)}: {shares}. Findings: {findings or 'none'}")
    assert profile["modules"] and profile["layers"]
    assert (phases["backward"] > 0) == (name in TRAINING)


@pytest.mark.parametrize("name", INFERRING)
def test_run_py_gains_what_tune_claims(answer_of, row, kept, name):
    export = kept / name
    answer = answer_of(name, ["tune", "--budget", BUDGETS[name], "--out", str(export)], INFERRING[name].format("seen"))
    setting = f"{answer['best']['precision']} {answer['best']['optimize']}"
    model_gain = answer["export"].get("model_speedup") or answer["export"]["speedup"]
    row(f"{name}: its model", f"{model_gain:.2f}x in {setting}, after {units.clock(answer['command_s'])}")

    shutil.copytree(kept / "user", "copy")
    words = shlex.split(INFERRING[name].format("unseen"))
    if words[0] == "python":
        del words[0]
    else:
        words[0] = shutil.which(words[0], path=PATH["PATH"])
    commands = {"plain": [sys.executable, *words], "fast": [sys.executable, export / "run.py", *words]}
    seconds = {side: [] for side in commands}
    results = {}
    for pair in range(PAIRS):
        for side in list(commands)[:: (-1) ** pair]:
            seconds[side].append(timed(commands[side]))
            results[side] = numbers_in(Path("copy", RESULTS[name]))
    gain = statistics.geometric_mean(plain / fast for plain, fast in zip(*seconds.values(), strict=True))
    claim = answer["script"]["speedup"]
    text = f"{gain:.2f}x, from {units.seconds(statistics.median(seconds['plain']))}; claimed {claim:.2f}x"
    row(f"{name}: the whole script", text, "within 10%", abs(gain / claim - 1) <= 0.1)
    error = numpy.linalg.norm(results["fast"] - results["plain"]) / numpy.linalg.norm(results["plain"])
    row(f"{name}: the error of its results", f"{error:.1e}", "1e-3", bool(error <= 1e-3))


def timed(words):
    """Seeds Python's `random` from outside, since Demucs shifts each song at random."""
    Path("seeding").mkdir(exist_ok=True)
    Path("seeding/sitecustomize.py").write_text("import random\nrandom.seed(0)\n")
    environment = os.environ | PATH | {"PYTHONPATH": str(Path("seeding").absolute())}
    began = time.monotonic()
    done = subprocess.run(words, cwd="copy", env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.monotonic() - began


def numbers_in(path):
    if path.is_dir():
        return numpy.concatenate([soundfile.read(file)[0] for file in sorted(path.rglob("*.*"))])
    if path.suffix == ".npy":
        return numpy.load(path)
    rows = [line.split(",") for line in path.read_text().splitlines()]
    return numpy.array([float(score) * (-1) ** (label == "NEGATIVE") for label, score in rows])
