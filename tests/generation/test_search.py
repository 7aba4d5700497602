"""What `tune` tries for `generate`."""

import pytest

from bench_runner.config.compose.composer import Composer
from bench_runner.core.errors import UsageError
from bench_runner.tuning.batches import try_batches
from bench_runner.tuning.budget import Budget
from bench_runner.tuning.candidates import Baseline, Candidate, Traits
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import plan_search
from tests.generation.writers import prompt_file, writer
from tests.harness import needs
from tests.tuning.fake_prober import FakeProber, made_row


@pytest.mark.quick
@pytest.mark.parametrize(
    ("seconds", "limits", "tried", "better"),
    [
        ({4: 2.0, 16: 4.0}, Limits(), [4, 16], [4, 16]),
        ({4: 3.8, 16: 4.0}, Limits(), [4], []),
        ({4: 2.0, 16: 4.0}, Limits(latency_s=5), [4, 16], [4]),
    ],
)
def test_batches_grow_while_they_gain_within_the_limits(seconds, limits, tried, better):
    answer = Candidate(0, "fp32 default", Traits(), probes={1: made_row(1, 1.0)}, best=1)
    prober = FakeProber(lambda probe: made_row(probe.size, seconds[probe.size]))
    batches = try_batches(answer, [4, 16], Baseline(answer, 1), prober, limits, Budget())
    assert prober.sizes == tried
    assert [batch.row["batch_size"] for batch in batches if batch.is_better] == better
    assert batches[0].gain == pytest.approx(4 / seconds[4])


def planned(*overrides, **options):
    return plan_search(Composer(), [*writer(), "device=cpu", *overrides], TuneOptions(**options))


@needs("transformers", "jiwer", "ctranslate2")
def test_the_plan_has_engines_threads_and_batches():
    plan = planned(prompt_file(), max_wer=0.02)
    settings = {(each.config.precision.computes_in, each.config.optimize.mode) for each in plan.experiments}
    assert settings >= {("fp32", "eager"), ("fp32", "ctranslate2"), ("int8", "ctranslate2"), ("fp32", "compile")}
    assert not {mode for _, mode in settings} & {"jit", "aot", "onnxruntime"}
    assert (plan.benchmark, plan.tweaks, plan.larger_batches) == ("generate", ["threads"], [4, 16])
    assert (plan.config.batch_size, plan.config.verify.max_wer) == (1, 0.02)
    assert planned("suite=generate", prompt_file(), "batch_size=1").larger_batches == []
    assert planned("suite=generate", prompt_file(), max_size=8).larger_batches == [4, 8]


@needs("transformers")
def test_an_export_needs_real_input():
    with pytest.raises(UsageError, match=r"verify\.input"):
        planned("suite=generate", out="fast")


@needs("transformers", "jiwer")
def test_only_an_answer_that_will_be_exported_may_overrun_the_budget_to_be_confirmed():
    assert planned("suite=generate", prompt_file(), budget_s=240, out="fast").grace_s == 120
    assert planned("suite=generate", prompt_file(), budget_s=240).grace_s == 0
    assert planned("suite=inference", budget_s=240, out="fast").grace_s == 0
