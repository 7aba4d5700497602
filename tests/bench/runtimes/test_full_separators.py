"""The six separators at full size, on one chunk of their own length, with the whole check."""

import pytest

from bench_runner import units
from bench_runner.report.fields import speedup_text
from tests import separators

pytestmark = pytest.mark.benchmark

ON_CPU = ["suite=inference", "device=cpu", "timeout_s=7200"]
BRIEFLY = ["timing.processes=1", "timing.warmup=1", "timing.iterations=1"]


def described(own):
    if own["status"] != "ok":
        return f"{own['status']}: {own['error']}"
    figures = f"{speedup_text(own)}, {own['verification']}, error {own['relative_error']:.0e}"
    costs = f"export {units.seconds(own['export_s'])}, build {units.seconds(own['compile_s'])}"
    return f"{figures}, {own['runtime_share']:.0%} in the runtime, {units.size(own['peak_memory_bytes'])}, {costs}"


@pytest.mark.parametrize("name", separators.NAMES)
def test_it_passes(sweep, row, name):
    for own in sweep(*separators.full(name), "optimize=onnxruntime,openvino,aot", *BRIEFLY, base=ON_CPU):
        is_right = own["status"] == "ok" and own["verification"] in ("passed", "partial")
        row(f"{name}, chunk {own['chunk_size']}, {own['optimize']}", described(own), "passes", is_right)


def test_the_fastest_way_to_run_htdemucs(sweep, row):
    rows = sweep("model=htdemucs", "optimize=onnxruntime,openvino", "precision=fp32,amp_bf16", base=ON_CPU)
    ran = [own for own in rows if own["status"] != "unsupported"]
    best = max((own for own in ran if own["status"] == "ok"), key=lambda own: own["speedup"])
    for own in ran:
        target = ("1.2x", own["speedup_low"] >= 1.2) if own is best else ()
        row(f"HTDemucs, {own['optimize']} {own['precision']}", described(own), *target)
