"""An export, or one of its rivals, in a user's program with nothing of bench-runner.

Usage: in_a_program.py NAME FOLDER. For each number that it reads it takes that many steps, and prints their median
time. `loss` and `tracks` in place of a name print the export's figures as JSON.
"""

import json
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch

name, folder = sys.argv[1], Path(sys.argv[2])
answers, sys.stdout = sys.stdout, sys.stderr
code = runpy.run_path(str(folder / "model.py"))
calls = code["storage"].read(folder / "check/samples.pt")["claim"]
separates = calls[0][0] == "separate"
torch.set_grad_enabled(False)


def reference(side="reference"):
    return runpy.run_path(str(folder / f"check/{side}.py"))["load"]()


def original():
    loaded = reference()
    return (loaded.models[0].run if separates else loaded).original.module


def song(seconds, rate=44100, channels=2):
    return 0.1 * torch.randn(channels, round(seconds * rate))


def outputs(net):
    results = [net.separate(*inputs) if separates else net(*inputs) for _, inputs in calls]
    return torch.cat([(x if isinstance(x, torch.Tensor) else x["last_hidden_state"]) for x in results])


def loss():
    ours, theirs = outputs(code["load"]()), outputs(reference())
    return {"relative_error": float((ours - theirs).double().norm() / theirs.double().norm())}


def tracks():
    net, figures = code["load"](), {}
    for seconds, rate, channels in ((0.1, 44100, 2), (3.4, 48000, 1), (240, 22050, 2)):
        audio, start = song(seconds, rate, channels), time.perf_counter()
        stems = net.separate(audio, rate)
        assert stems.shape[1:] == audio.shape and stems.isfinite().all()
        figures[seconds] = time.perf_counter() - start
    return figures


def step_of(name):
    inputs = (song(59.5), 44100) if separates else calls[0][1]
    if name == "apply_model":
        from demucs.apply import apply_model

        module = original()
        return lambda: apply_model(module, inputs[0][None], shifts=1, overlap=0.25)
    if separates:
        net = code["load"]() if name == "export" else reference("baseline")
        return lambda: net.separate(*inputs)
    net = code["load"]() if name == "export" else torch.compile(original()) if name == "torch.compile" else original()
    return lambda: net(*inputs)


if name in ("loss", "tracks"):
    print(json.dumps(loss() if name == "loss" else tracks()), file=answers)
    sys.exit()
step = step_of(name)
for line in sys.stdin:
    seconds = []
    for _ in range(int(line)):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    time.sleep(0.05)  # Its threads spin for a moment, on the cores of the next program.
    print(statistics.median(seconds), file=answers, flush=True)
