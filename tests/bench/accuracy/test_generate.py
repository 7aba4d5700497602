"""`suite=generate` against a bare loop over `generate`, with one thread."""

import statistics
import sys
from pathlib import Path

import pytest

from bench_runner.core import units
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from tests.bench.turns import time_over
from tests.harness import QUICK, config_of

pytestmark = [pytest.mark.benchmark, pytest.mark.usefixtures("on_one_core")]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_it_reads_as_a_bare_loop_does(sweep, pool, row, on_hub, name, kind):
    on_hub(name)
    model = [*QUICK, "model=hf", f"model.name={name}", "suite=generate"]
    (own,) = sweep(*model, "timing.iterations=5")
    row(
        f"{name}: the first token, and each further one",
        ", ".join(units.seconds(own[f"{key}_token_s"]) for key in ("first", "next")),
    )
    script = [sys.executable, Path(__file__).with_name("bare_generate.py"), name, kind, "128", "32"]
    with WorkerFactory(
        config_of(*model), "generate", RunContext(pool, "cpu", Path("ours.log"), Deadline(None))
    ) as subject:
        ratio = statistics.median(ratios := time_over(subject, script, pairs=5, rounds=6, steps=1))
    text = f"{ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    row("Its time over that of the loop", text, "within 3%", abs(ratio - 1) <= 0.03)
