"""Which forms of int8 are tried, in which order, and how often."""

import pytest
import torch
from torch import nn

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.context import Context
from bench_runner.backends.int8.repair import Int8Search
from bench_runner.backends.int8.sensitivity import few_items
from bench_runner.devices.cpu import Cpu
from tests.exported_models import Outlier
from tests.harness import config_of, exported

pytestmark = pytest.mark.quick
MODULE = Outlier().requires_grad_(False)
LAYERS = [f"layers.{number}" for number in range(4)]
SAMPLES = [(torch.randn(8, 64, generator=torch.Generator().manual_seed(0)),)]


@pytest.fixture
def search(tmp_path):
    """Returns the choice, the trials and the reports. A trial is right if `is_right(by_rows, float_layers)`."""
    cache = ArtifactCache(tmp_path, "test")

    def choose(is_right, *overrides, name="graph"):
        trials = []
        reports = []

        def trial(by_rows, float_layers):
            trials.append((by_rows, list(float_layers)))
            return lambda x: MODULE(x) * (1 if is_right(by_rows, float_layers) else -1)

        config = config_of(*exported("Outlier", "[batch,64]"), "precision=int8_dynamic", *overrides)
        context = Context(Cpu(), cache, cache, "code", None, lambda example: SAMPLES, "", report=reports.append)
        forms = (lambda layers: trial(False, layers), lambda layers: trial(True, layers))
        choice = Int8Search(config, context, MODULE, name, LAYERS, lambda: SAMPLES, *forms).choose()
        return (choice.has_row_scales, choice.float_layers), trials, reports

    return choose


def needs_its_outlier_in_float(by_rows, float_layers):
    return "layers.2" in float_layers


def test_the_fastest_form_is_taken_at_once_if_it_meets_the_limits(search):
    assert search(lambda *_: True)[:2] == ((False, []), [(False, [])])


@pytest.mark.parametrize("named", ["null", "[]"])
def test_a_scale_for_each_row_comes_before_any_layer_in_float(search, named):
    choice, trials, _ = search(lambda by_rows, _: by_rows, f"precision.float_layers={named}")
    assert choice == (True, []) and trials[0] == (False, [])
    assert not any(float_layers for _, float_layers in trials)


def test_naming_the_layers_that_were_found_gives_the_same_model_without_a_trial(search):
    assert search(needs_its_outlier_in_float)[0] == (True, ["layers.2"])
    assert search(None, "precision.float_layers=[layers.2]")[:2] == ((True, ["layers.2"]), [])


def test_a_job_searches_once_for_each_size_and_limit_and_ranks_only_once(search):
    choice, _, reports = search(needs_its_outlier_in_float)
    assert any("ranking" in text for text in reports)
    assert search(None)[:2] == (choice, [])
    for overrides, name in ((["verify.min_cosine=0.999"], "graph"), ([], "another size")):
        again, trials, reports = search(needs_its_outlier_in_float, *overrides, name=name)
        assert again == choice and trials and not any("ranking" in text for text in reports)


def test_a_screening_repairs_only_for_a_limit_that_was_typed(search):
    assert search(needs_its_outlier_in_float, "verify.stage=screen")[0] == (True, [])
    assert search(needs_its_outlier_in_float, "verify.stage=screen", "verify.min_cosine=0.99")[0] == (
        True,
        ["layers.2"],
    )


def test_layers_are_ranked_on_few_tokens_unless_the_batch_cannot_be_cut():
    words = nn.Embedding(9, 4)
    batch = (torch.ones(32, 64, dtype=torch.long),)
    assert [list(x.shape) for (x,) in few_items(words, [batch, batch])] == [[4, 64]]
    assert len(few_items(words, [(batch[0][:1],)] * 20)) == 4
    fixed = nn.Sequential(words, nn.Unflatten(0, (2, 16)))
    assert few_items(fixed, [batch]) == [batch]
