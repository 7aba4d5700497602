"""Pretrained ResNet-50 on real photographs, with one thread: against eager, hand-written scripts and optimum-intel."""

import statistics
import sys
from pathlib import Path

import numpy
import pytest
import torch

from bench_runner.portable.usage_statistics import switch_off_usage_statistics
from bench_runner.report.fields import speedup_text
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from tests import real_samples
from tests.bench.turns import time_over
from tests.harness import ROOT, config_of
from tests.in_process import built

pytestmark = [pytest.mark.benchmark, pytest.mark.usefixtures("on_one_core")]

INTEL = ROOT / ".venv-intel/bin/python"
RESNET = ["model=hf", f"model.name={real_samples.RESNET}", "data=image_folder", "data.path=photographs"]
RESNET += ["suite=inference", "device=cpu", "threads=1"]
BY_HAND = Path(__file__).with_name("by_hand.py")


def test_resnet_50(sweep, pool, row, on_hub):
    on_hub(real_samples.RESNET)
    switch_off_usage_statistics()  # for the scripts too
    real_samples.write_photographs("photographs")
    rows = sweep("optimize=onnxruntime,openvino", "precision=fp32,int8", "timing.budget_s=20", base=RESNET)
    eager = built("inference", *RESNET)
    numpy.save("photographs.npy", numpy.stack([x for (x,) in eager.samples.batches("calibration", eager.inputs)[0]]))
    for own in rows:
        name, is_int8 = f"{own['optimize']} {own['precision']}", own["precision"] == "int8"
        least = (4 if torch.cpu._is_vnni_supported() else 2.5) if is_int8 else 1.5
        text = f"{speedup_text(own)}, {own['verification']}, {own['label_agreement']:.1%} of labels"
        if is_int8:
            text += f" ({own['label_agreement_with_ties']:.1%} with near ties), {len(own['float_layers'])} in float"
        row(f"{name} against eager", text, f"{least}x", own["status"] == "ok" and own["speedup"] >= least)

        config = config_of(*RESNET, f"optimize={own['optimize']}", f"precision={own['precision']}")
        config = config.model_copy(
            update={"precision": config.precision.model_copy(update={"float_layers": own["float_layers"]})}
        )
        rivals = [("a script", sys.executable, name, 1.03)]
        if own["optimize"] == "openvino":
            rivals.append(("optimum-intel", INTEL, f"optimum-intel {own['precision']}", 1.0))
        with WorkerFactory(config, "inference", RunContext(pool, "cpu", Path("ours.log"), Deadline(None))) as subject:
            for rival, python, script, most in rivals:
                ratio = statistics.median(ratios := time_over(subject, [python, BY_HAND, script, "1"]))
                text = f"{ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
                row(f"Its time over that of {rival}", text, f"at most {most:.2f}", ratio <= most)
