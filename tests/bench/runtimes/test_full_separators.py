"""The six separators at full size, on chunks of their own length."""

import pytest

from bench_runner import units
from bench_runner.report.fields import speedup_text
from tests import separators

pytestmark = pytest.mark.benchmark

ON_CPU = ["suite=inference", "device=cpu", "timeout_s=7200"]
ONE_STEP = ["timing.processes=1", "timing.warmup=0", "timing.iterations=1", "baseline.enabled=false"]


def described(own):
    if own["status"] != "ok":
        return f"{own['status']}: {own['error']}"
    memory = units.size(own["peak_memory_bytes"])
    if own["is_baseline"]:
        return memory
    costs = f"export {units.seconds(own['export_s'])}, build {units.seconds(own['compile_s'])}"
    return f"error {own['relative_error']:.1e}, {own['runtime_share']:.0%} in the runtime, {memory}, {costs}"


@pytest.mark.parametrize("name", separators.NAMES)
def test_it_passes(sweep, row, name):
    model = separators.in_one_comparison(separators.full(name))
    for own in sweep(*model, "optimize=default,onnxruntime,openvino,aot", "threads=1", *ONE_STEP, base=ON_CPU):
        is_right = own["status"] == "ok" and (own["is_baseline"] or own["relative_error"] < 1e-4)
        row(f"{name}, chunk {own['chunk_size']}, {own['optimize']}", described(own), "passes", is_right)


def test_the_fastest_way_to_run_htdemucs(sweep, row):
    rows = sweep("model=htdemucs", "optimize=openvino", "precision=fp32,amp_bf16", base=ON_CPU)
    ran = [own for own in rows if own["status"] == "ok" and own["verification"] in ("passed", "partial")]
    best = max(ran, key=lambda own: own["speedup"])
    for own in ran:
        target = ("1.2x", own["speedup_low"] >= 1.2) if own is best else ()
        text = f"{speedup_text(own)}, {own['verification']}, {described(own)}"
        row(f"HTDemucs, {own['optimize']} {own['precision']}", text, *target)
