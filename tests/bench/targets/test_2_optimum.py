"""The same sweep in optimum-benchmark and here, each as one whole command."""

import json
import os
import statistics
from pathlib import Path

import pandas
import pytest

from tests.bench.targets.commands import ONE_PROCESS, cost_of, run
from tests.harness import ROOT

pytestmark = pytest.mark.benchmark

OPTIMUM = ROOT / ".venv-optimum/bin/optimum-benchmark"
SWEEP = [*ONE_PROCESS, "suite=inference", "chunk_size=64", "batch_size=1,2,3,4", "threads=1"]
MODELS = {
    "`model=resnet50`": ["model=resnet50"],
    "`model=hf`, their class": ["model=hf", "model.name=microsoft/resnet-50", "model.pretrained=false"],
}


@pytest.mark.skipif(not OPTIMUM.exists(), reason="needs the environment that `make bench` sets up")
def test_resnet_50(row):
    def ours():
        return {name: run(*SWEEP, *model).seconds for name, model in MODELS.items()}

    ours()  # downloads the model's config, and brings the libraries into the page cache
    cost_of(OPTIMUM, "--help", env=os.environ)
    before = [ours(), ours()]
    config = ["--config-dir", Path(__file__).parent, "--config-name", "optimum"]
    theirs = cost_of(OPTIMUM, *config, "-m", "scenario.input_shapes.batch_size=1,2,3,4", env=os.environ).seconds
    times = [*before, ours(), ours()]  # around theirs, so that drift cancels

    reports = [json.loads(path.read_text())["forward"] for path in Path().glob("multirun/*/*/*/benchmark_report.json")]
    assert [(report["latency"]["count"], report["memory"]["max_ram"] > 0) for report in reports] == [(20, True)] * 4
    results = pandas.read_parquet("outputs/results.parquet")
    assert results.samples.eq(20).all() and results.warmup_steps.eq(5).all() and results.peak_memory_bytes.gt(0).all()
    steps_s = 25 * results.groupby("batch_size").time_s.median().sum()
    row("ResNet-50 at four batch sizes in optimum-benchmark 0.6.0", f"{theirs:.0f} s; the steps take {steps_s:.1f} s")
    for name, least in zip(MODELS, (8, 6), strict=True):  # The second also pays for transformers, as theirs does.
        seconds = statistics.median(one[name] for one in times)
        row(
            f"The same with {name}",
            f"{seconds:.1f} s, {theirs / seconds:.1f} times quicker",
            f"{least} times",
            theirs / seconds >= least,
        )
