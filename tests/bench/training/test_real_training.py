"""`tune --budget 10min` on five unedited training programs. Each then trains some 300 steps with and without run.py.

Those runs are timed apart from bench-runner, by a `sitecustomize` that notes each backward pass, from the 20th on.
In later pairs it also nudges the first weights by some thousandths, which shows how far chance moves a loss.
EXAMPLES_CLONE and NANOGPT_CLONE name clones of pytorch/examples and nanoGPT. EXPORTS keeps the answers.
"""

import importlib.util
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench_runner.core import units
from tests.bench.scripts.test_users_scripts import PATH, files_in
from tests.bench.training import projects
from tests.bench.training.projects import PROJECTS

pytestmark = pytest.mark.benchmark

CLONES = [Path(os.environ.get(name, "unset")).absolute() for name in ("EXAMPLES_CLONE", "NANOGPT_CLONE")]
WARM_UP = 20
PAIRS = 4
NOTING = """\
import atexit, gc, json, os, time, torch
notes = []
backward = torch.Tensor.backward
def noted(loss, *args, **kwargs):
    if not notes:
        for weight in filter(lambda value: type(value) is torch.nn.Parameter, gc.get_objects()):
            weight.data.mul_(1 + float(os.environ["NUDGE"]))
    notes.append((time.monotonic(), loss.item()))
    return backward(loss, *args, **kwargs)
torch.Tensor.backward = noted
atexit.register(lambda: notes and json.dump(notes, open(os.environ["NOTES"], "w")))
"""


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    if not all(clone.is_dir() for clone in CLONES):
        pytest.skip("set EXAMPLES_CLONE and NANOGPT_CLONE")
    folder = Path(os.environ.get("EXPORTS") or tmp_path_factory.mktemp("training")).absolute()
    if not (folder / "projects").exists():
        projects.write(folder / "projects", *CLONES)
    return folder


@pytest.mark.parametrize("name", PROJECTS)
def test_run_py_gains_what_tune_claims(start, row, kept, name):
    project = PROJECTS[name]
    if name in ("mnist", "vae") and not importlib.util.find_spec("torchvision"):
        pytest.skip("needs torchvision")
    answer = tuned(start, kept, name)
    changes = ", ".join(answer["changes"]) or "nothing"
    row(
        f"{name}: the answer",
        f"{changes}, after {units.clock(answer['command_s'])}",
        "10:00",
        answer["command_s"] <= 600,
    )

    shutil.copytree(kept / "projects", "copy")
    folder = Path("copy", project.folder)
    words = shlex.split(project.command.format(project.length))
    commands = {"plain": words, "fast": [str(kept / name / "run.py"), *words]}
    runs = {side: [] for side in commands}
    for pair in range(PAIRS):
        for side in list(commands)[:: (-1) ** (pair + 1)]:
            runs[side].append(trained(commands[side], folder, nudge=pair / 1000))
    step_s, whole_s = (
        {side: statistics.geometric_mean(run[key] for run in runs[side]) for side in runs}
        for key in ("step_s", "whole_s")
    )
    gain = step_s["plain"] / step_s["fast"]
    claim = answer["script"]["speedup"] if answer["script"] else 1.0
    row(
        f"{name}: its steps",
        f"{gain:.2f}x, from {units.seconds(step_s['plain'])}; claimed {claim:.2f}x",
        "within 10%",
        abs(gain / claim - 1) <= 0.1,
    )
    row(f"{name}: the whole run", f"{whole_s['plain'] / whole_s['fast']:.2f}x, from {units.seconds(whole_s['plain'])}")
    losses = runs["plain"][0]["losses"]
    plain, fast = ([statistics.fmean(run["losses"][-50:]) for run in runs[side]] for side in runs)
    allowed = max(max(plain) - min(plain), 0.02 * abs(losses[0] - plain[0]))
    holds = abs(statistics.fmean(fast) - statistics.fmean(plain)) <= allowed
    text = f"{min(fast):.4g} to {max(fast):.4g} against {min(plain):.4g} to {max(plain):.4g}, from {losses[0]:.4g}"
    row(f"{name}: the loss of the last 50 of {len(losses)} steps", text, "within that range, or 2% of its fall", holds)
    if project.load:  # The last run was a fast one.
        code = f"import functools, torch; load = functools.partial(torch.load, weights_only=False); {project.load}"
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


def tuned(start, kept, name):
    project = PROJECTS[name]
    file = kept / f"{name}.json"
    if not file.exists():
        before = files_in(kept / "projects")
        began = time.monotonic()
        words = ["--budget", "10min", "--out", str(kept / name), f"output_dir={kept / 'store'}", "--format", "json"]
        script = ["python", *shlex.split(project.command.format(project.full_length))]
        with file.with_suffix(".log").open("w") as log:
            folder = kept / "projects" / project.folder
            command = start("tune", *words, "--", *script, cwd=folder, env=PATH, stdin=subprocess.DEVNULL, stderr=log)
            out, _ = command.communicate()
        assert command.returncode == 0, file.with_suffix(".log").read_text()
        assert files_in(kept / "projects") == before
        file.write_text(json.dumps(json.loads(out) | {"command_s": time.monotonic() - began}))
    return json.loads(file.read_text())


def trained(words, folder, nudge):
    noting = Path("noting").absolute()
    noting.mkdir(exist_ok=True)
    (noting / "sitecustomize.py").write_text(NOTING)
    path = os.pathsep.join([str(noting), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    environment = os.environ | {"PYTHONPATH": path, "NOTES": str(noting / "notes.json"), "NUDGE": str(nudge)}
    began = time.monotonic()
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    whole_s = time.monotonic() - began
    times_s, losses = zip(*json.loads((noting / "notes.json").read_text()), strict=True)
    return {
        "step_s": (times_s[-1] - times_s[WARM_UP]) / (len(times_s) - 1 - WARM_UP),
        "whole_s": whole_s,
        "losses": losses,
    }
