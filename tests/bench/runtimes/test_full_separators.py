"""The six separators at full size, on chunks of their own length."""

import time

import pytest
import torch

from bench_runner.core import units
from bench_runner.models.tasks import AUDIO_LEVEL
from bench_runner.protocol import RUNTIME_NS
from bench_runner.report.fields import speedup_text
from bench_runner.verify.checks.difference import Difference
from bench_runner.verify.tolerances import TOLERANCES
from tests import separators
from tests.in_process import built

pytestmark = pytest.mark.benchmark

ON_CPU = ["suite=inference", "device=cpu", "timeout_s=7200"]


@pytest.mark.parametrize("name", separators.NAMES)
def test_it_passes(row, name, monkeypatch, tmp_path):
    """One call of each, on an input that was not traced. The whole check of all six takes hours on a CPU."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    model = [*separators.with_made_up_weights(separators.full(name)), *["chunk_size=10s"] * (name == "HDemucs")]
    eager = built("inference", *model)
    x = torch.randn_like(eager.inputs[0]) * AUDIO_LEVEL
    with torch.no_grad():
        wanted = eager.forward(x)
    for mode in ("onnxruntime", "openvino", "aot"):
        own = built("inference", *model, f"optimize={mode}")
        start = time.perf_counter()
        with torch.no_grad():
            output = own.forward(x)
        share = own.counters()[RUNTIME_NS] / 1e9 / (time.perf_counter() - start)
        error = Difference.of([output], [wanted]).error
        costs = f"export {units.seconds(own.programs[0].columns()['export_s'])}, build {units.seconds(own.wrap_s)}"
        text = f"error {error:.1e}, {share:.0%} in the runtime, {costs}"
        row(f"{name}, {x.shape[-1]:,} samples, {mode}", text, "1e-4", error < TOLERANCES["fp32"])


def test_the_fastest_way_to_run_htdemucs(sweep, row):
    rows = sweep("model=htdemucs", "optimize=openvino", "precision=fp32,amp_bf16", base=ON_CPU)
    ran = [own for own in rows if own["status"] == "ok" and own["verification"] in ("passed", "partial")]
    best = max(ran, key=lambda own: own["speedup"])
    for own in ran:
        target = ("1.2x", own["speedup_low"] >= 1.2) if own is best else ()
        text = f"{speedup_text(own)}, {own['verification']}, error {own['relative_error']:.1e}"
        text += f", {own['runtime_share']:.0%} in the runtime, {units.size(own['peak_memory_bytes'])}"
        row(f"HTDemucs, {own['optimize']} {own['precision']}", text, *target)
