"""`tune` against a sweep of the whole grid, on the same settings and with the same effort."""

import json
import shutil
import time

import pytest

from bench_runner.core import units
from bench_runner.report.fields import speedup_text
from bench_runner.tuning.advice import is_trusted
from tests import real_samples

pytestmark = pytest.mark.benchmark

MODELS = {
    "ResNet-18 at 64 pixels": ["model=resnet18", "chunk_size=64"],
    "segnet at 64 pixels": ["model=segnet", "chunk_size=64"],
    "MiniLM": real_samples.on_sentences(),
}
SHARED = ["suite=inference", "device=cpu", "threads=1", "verify.tolerance=0.05"]
SETTINGS = ["precision=fp32,amp_bf16", "optimize=default,channels_last,onnxruntime,openvino", "timing.budget_s=3"]


def timed(work):
    start = time.monotonic()
    return work(), time.monotonic() - start


def setting(own):
    return [f"{key}={own[key]}" for key in ("batch_size", "precision", "optimize")]


@pytest.mark.parametrize("name", MODELS)
def test_the_search_is_near_the_best_in_a_third_of_the_time(cli, sweep, row, pool, name):
    base = [*SHARED, *MODELS[name]]
    out, search_s = timed(lambda: cli("tune", *base, *SETTINGS, "--max-size=16", "--budget=10min", "--format=json").out)
    found = json.loads(out)["best"]
    shutil.rmtree(pool.scratch_dir / "exports")  # The grid has to export its own graphs too.
    rows, grid_s = timed(lambda: sweep(*SETTINGS, "batch_size=1,4,16", "baseline.batch_size=1", base=base))
    best = max(filter(is_trusted, rows), key=lambda own: own["speedup"] or 1)
    times = f"{units.clock(search_s)} against {units.clock(grid_s)}"
    row(f"{name}: the search's time against the grid's", times, "a third", search_s <= grid_s / 3)

    text, share = "the same setting", 1.0
    if setting(found) != setting(best):
        (paired,) = sweep(*setting(found), *(f"baseline.{word}" for word in setting(best)), base=base)
        text, share = f"{speedup_text(paired)} of {' '.join(setting(best))}", paired["speedup"]
    row(f"Its answer, {' '.join(setting(found))}", text, "0.95x", share >= 0.95)
