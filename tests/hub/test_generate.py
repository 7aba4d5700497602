import pytest
import torch

from tests.harness import VERIFIED, known, needs
from tests.hub.tiny import saved
from tests.in_process import built

pytestmark = needs("transformers")
SHORT = ["suite=generate", "suite.generate.new_tokens=5", "batch_size=2"]


def test_the_figures_add_up_and_a_setting_is_verified(sweep):
    (row,) = sweep(*saved("GPT2LMHeadModel"), *SHORT, "precision=amp_bf16", base=VERIFIED)
    assert (row["verification"], row["new_tokens"]) == ("passed", 5), row["error"]
    assert row["relative_error"] > 1e-4 and row["tokens_per_s"] == pytest.approx(10 / row["time_s"])
    assert 0 < row["first_token_s"] + 4 * row["next_token_s"] < row["time_s"]


@needs("torchao")
@pytest.mark.slow
def test_static_int8_quantizes_the_decoder(sweep):
    (row,) = sweep(*saved("T5ForConditionalGeneration"), *SHORT, "precision=int8", "precision.float_layers=[]")
    assert row["status"] == "ok" and row["layers_by_type"]["int8"] > 5, row["error"]


def test_another_model_is_a_mismatch_and_another_cache_is_not(sweep):
    model = [*saved("GPT2LMHeadModel"), *SHORT]
    _, cache = sweep(*model, "suite.generate.cache=dynamic,none", "variants=[suite.generate.cache]", base=VERIFIED)
    keys = ["+model.kwargs.layer_norm_epsilon=1e-5,1e-3", "variants=[model.kwargs.layer_norm_epsilon]"]
    _, other = sweep(*model, *keys, base=VERIFIED)
    assert (cache["verification"], other["status"]) == ("passed", "mismatch"), cache["error"]


@pytest.mark.parametrize(
    "name",
    ["GPT2LMHeadModel", "T5ForConditionalGeneration", "WhisperForConditionalGeneration", "VisionEncoderDecoderModel"],
)
def test_exactly_that_many_tokens_come_even_if_the_model_would_stop(name):
    benchmark = built("generate", *saved(name), *SHORT[1:])
    calls = []

    def prefer_the_end(layer, inputs, logits):
        calls.append(logits.shape)
        return logits.index_fill(-1, torch.tensor([2]), 100)

    benchmark.eager_module.inner.get_output_embeddings().register_forward_hook(prefer_the_end)
    with torch.no_grad():
        assert set(benchmark.sample(1)) == {"step", "first_token", "next_token"}
    assert len(calls) == 5 and benchmark.problem() is None


def test_the_peak_holds_the_cache(sweep):
    model = saved("GPT2LMHeadModel", n_layer=8, n_embd=64, n_positions=64)
    short, long = sweep(*model, "suite=generate", "chunk_size=2", "batch_size=8", "suite.generate.new_tokens=2,22")
    keys_and_values = 2 * 8 * 8 * 20 * 64 * 4
    assert long["peak_memory_bytes"] - short["peak_memory_bytes"] == pytest.approx(keys_and_values, rel=0.2)


def test_what_cannot_generate_says_so(sweep):
    (plain,) = sweep(*known("small_convnet"), *SHORT)
    (traced,) = sweep(*saved("GPT2LMHeadModel"), *SHORT, "optimize=jit")
    assert (plain["status"], traced["status"]) == ("unsupported", "unsupported") and "suite=inference" in plain["error"]
    with pytest.raises(ValueError, match="holds 32 tokens"):
        built("generate", *saved("GPT2LMHeadModel"), "chunk_size=8")
