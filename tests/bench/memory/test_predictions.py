"""`fit` against a measurement, at 8 times its largest probe or more. CASES chooses cases by a pattern."""

import json
import os
import re
import statistics
import time

import pytest

from bench_runner.config.chunk import Chunk
from bench_runner.core import units
from tests.harness import QUICK, needs_shared_data
from tests.separators import full

pytestmark = pytest.mark.benchmark

# Each with its chunk for a batch of 32, and its batch and chunk for a long one.
MODELS = {
    "resnet18": (["model=resnet18"], 224, (1, 1024)),
    "resnet50": (["model=resnet50"], 128, (2, 1024)),
    "resnet50 on one thread": (["model=resnet50", "threads=1"], 96, (1, 1024)),
    "segnet": (["model=segnet"], 128, (2, 1024)),
    "waveunet": (["model=waveunet"], 16384, (2, "6s")),
    "htdemucs": (["model=htdemucs"], 8192, (1, "6s")),
    "hdemucs": (["model=hdemucs"], 8192, (1, "6s")),
    "BS-RoFormer": ([*full("BS-RoFormer"), "+model.kwargs.depth=2"], 8192, (1, "6s")),
    "MiniLM": (["model=hf", "model.name=sentence-transformers/all-MiniLM-L6-v2"], 64, (4, 512)),
    "distilgpt2": (["model=hf", "model.name=distilbert/distilgpt2"], 32, (1, 512)),
}
OTHERS = {
    "distilgpt2 generate, over batch": [*MODELS["distilgpt2"][0], "suite=generate", "batch_size=32", "chunk_size=32"],
    "distilgpt2 generate, over chunk": [*MODELS["distilgpt2"][0], "suite=generate", "batch_size=2", "chunk_size=512"],
    "waveunet track, over batch": ["model=waveunet", "suite=track", "batch_size=32", "chunk_size=16384"],
    "htdemucs track, over chunk": ["model=htdemucs", "suite=track", "chunk_size=6s", "suite.track.length=10s"],
}


def cases():
    for name, (model, short, (batch, long)) in MODELS.items():
        for suite in ("inference", "train"):
            yield f"{name} {suite}, over batch", [*model, f"suite={suite}", "batch_size=32", f"chunk_size={short}"]
            yield f"{name} {suite}, over chunk", [*model, f"suite={suite}", f"batch_size={batch}", f"chunk_size={long}"]
    yield from OTHERS.items()


def growth(fit):
    """Over its largest probe, in the size that grows most."""
    lengths = [Chunk.parse(one["chunk_size"]).length(44100) for one in (fit, *fit["probes"])]
    return max(fit["batch_size"] / max(one["batch_size"] for one in fit["probes"]), lengths[0] / max(lengths[1:]))


@needs_shared_data
def test_predictions(cli, sweep, row, capfd):
    errors, false_yeses, outside = [], 0, 0
    for name, case in cases():
        if not re.search(os.environ.get("CASES", ""), name):
            continue
        (fit,) = json.loads(cli("fit", "device=cpu", *case, "--format=json").out)
        (measured,) = sweep("threads=auto", *case, "timing.iterations=1", "timing.warmup=0", "save_allocations=true")
        peak = measured["peak_memory_bytes"]
        assert growth(fit) >= 8 and peak, measured["error"]
        errors.append(fit["predicted_bytes"] / peak - 1)
        false_yeses += fit["high_bytes"] < peak  # It would say yes to a limit between the two.
        outside += not fit["low_bytes"] <= peak <= fit["high_bytes"]
        ends = " to ".join(f"{fit[key] / peak - 1:+.1%}" for key in ("low_bytes", "high_bytes"))
        row(name, text := f"{units.size(peak)}: {errors[-1]:+.1%} ({ends})")
        with capfd.disabled():
            print(name, text)
    median, worst = statistics.median(map(abs, errors)), max(map(abs, errors))
    row(f"The median error of {len(errors)}", f"{median:.2%}", "2%", median <= 0.02)
    row("The worst", f"{worst:.1%}", "10%", worst <= 0.1)
    row("Peaks above their range, which could give a false yes", str(false_yeses), "0", not false_yeses)
    row("Peaks outside it", str(outside))


@pytest.mark.parametrize("model", ["resnet18", "resnet50", "segnet", "waveunet", "htdemucs", "hdemucs", "demucs"])
def test_it_answers_soon(start, row, model):
    """The whole command, for inference and training, with an empty store."""
    began = time.monotonic()
    sizes = ["batch_size=64", *["chunk_size=10s"] * ("demucs" in model or model == "waveunet")]
    command = start("fit", QUICK[0], f"model={model}", *sizes, "--max-memory=12GiB")
    assert "Predicted peak" in command.communicate()[0] and command.returncode == 0
    row(f"`fit model={model} {' '.join(sizes)}`", units.seconds(took := time.monotonic() - began), "30 s", took <= 30)
