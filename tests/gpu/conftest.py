"""Records each GPU test's outcome and figures as it ends, so that a run which is cut short still leaves them."""

import json
import os
from pathlib import Path

import pytest

ON_GPU = ["device=cuda:0", "timing.warmup=3", "timing.iterations=10", "timing.processes=1", "timeout_s=120"]
FIGURES = [
    "benchmark", "precision", "optimize", "batch_size", "status", "error", "warnings", "device_name", "time_s",
    "queued_time_s", "forward_s", "backward_s", "compile_s", "peak_memory_bytes", "reserved_memory_bytes", "speedup",
    "speedup_low", "speedup_high", "verification", "relative_error", "cuda_graph_skips", "runtime_version", "provider",
    "layers_by_type", "runtime_share", "memory_method", "float_layers",
]  # fmt: skip


@pytest.fixture
def run(sweep, record_property):
    """Records the rows before anything is asserted of them."""
    figures = []
    record_property("rows", figures)

    def on_gpu(*overrides):
        rows = sweep(*overrides, base=ON_GPU)
        figures.extend({name: row[name] for name in FIGURES if row[name] is not None} for row in rows)
        if any("Ampere" in (row["error"] or "") for row in rows):
            pytest.skip("needs an Ampere or later GPU")
        return rows

    return on_gpu


def pytest_runtest_logreport(report):
    if (file := os.environ.get("GPU_FIGURES")) and (report.when == "call" or not report.passed):
        line = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        line |= dict(report.user_properties) | ({"cause": report.longreprtext[-1500:]} if not report.passed else {})
        with Path(file).open("a", encoding="utf-8") as figures:
            print(json.dumps(line, default=str), file=figures)
