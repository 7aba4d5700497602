"""CTranslate2 on a GPU, against transformers' own logits and tokens."""

import pytest
import torch

from tests.backends.generators import inputs_for, multilingual_whisper, random_model
from tests.gpu.overrides import ALONE
from tests.harness import needs
from tests.hub.tiny import saved

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device"),
    needs("transformers", "ctranslate2"),
]
ENGINE = ["suite=generate", "suite.generate.new_tokens=5", "batch_size=2", "optimize=ctranslate2"]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration", "whisper"])
def test_inputs_on_the_gpu_give_the_same_tokens_there(name, tmp_path, monkeypatch):
    from bench_runner.backends.ctranslate2.conversion import convert
    from bench_runner.backends.ctranslate2.in_ctranslate2 import CTranslate2Engine

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = multilingual_whisper() if name == "whisper" else random_model(name)
    model.cuda()
    convert(model, tmp_path)
    engine = CTranslate2Engine(tmp_path, "float32", "cuda")
    call = {key: x.cuda() for key, x in inputs_for(model, 9, 4).items()} | {"max_new_tokens": 12}
    tokens = engine.generate(model, (), call)
    assert tokens.is_cuda and torch.equal(tokens, model.generate(**call))


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "T5ForConditionalGeneration", "WhisperForConditionalGeneration"])
def test_it_computes_in_the_type_that_was_asked_for(run, name):
    """In fp16 it pads the vocabulary to a multiple of 8, which must not show in the logits."""
    strict, half = run(*saved(name, vocab_size=67), *ENGINE, "precision=fp32_strict,amp_fp16", *ALONE)
    for row in (strict, half):
        assert (row["verification"], row["provider"]) == ("passed", "CUDA"), row["error"]
    assert (strict["compute_type"], half["compute_type"]) == ("fp32", "fp16")
    assert strict["relative_error"] < 1e-4 and half["relative_error"] > 1e-5


def test_a_named_layer_stays_in_float_beside_int8(run):
    int8 = ["precision=int8_dynamic", "precision.float_layers=[lm_head]"]
    (row,) = run(*saved("GPT2LMHeadModel"), *ENGINE, *int8, *ALONE)
    assert row["layers_by_type"] == {"int8": 8, "fp32": 1}, row["error"]
    assert 1e-5 < row["relative_error"] < 0.1
