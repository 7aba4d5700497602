"""`optimize=ctranslate2` in real workers, in an export, and on whisper-tiny."""

import json

import pytest
import torch

from tests.exporting.folders import BRIEFLY, alone
from tests.generation.writers import prompt_file, writer
from tests.harness import VERIFIED, needs
from tests.hub.tiny import saved
from tests.in_process import built
from tests.spoken import needs_espeak, sentences, write_speech

pytestmark = needs("transformers", "jiwer", "ctranslate2")
ENGINE = ["suite=generate", "suite.generate.new_tokens=6", "optimize=ctranslate2"]


def test_fixed_decoding_is_verified_and_says_what_it_computed_in(sweep):
    model = saved("WhisperForConditionalGeneration")
    fp32, half, weights = sweep(*model, *ENGINE, "batch_size=2", "precision=fp32,fp16,int8_weights", base=VERIFIED)
    assert (fp32["verification"], fp32["compute_type"], fp32["provider"]) == ("passed", "fp32", "CPU"), fp32["error"]
    assert fp32["relative_error"] < 1e-5 and fp32["runtime_version"] and fp32["first_token_s"] > 0
    assert half["status"] == "unsupported" and "float16" in half["error"]
    assert weights["status"] == "unsupported" and "int8_dynamic" in weights["error"]


def test_beams_with_bans_need_a_limit_on_the_word_error(sweep):
    beams = [f"+suite.generate.kwargs.{option}" for option in ("num_beams=3", "no_repeat_ngram_size=2")]
    settings = [*writer(), *ENGINE, prompt_file(6), *beams, "+suite.generate.kwargs.early_stopping=true"]
    (refused,) = sweep(*settings, base=VERIFIED)
    assert refused["status"] == "unsupported" and "num_beams with no_repeat_ngram_size" in refused["error"]
    (allowed,) = sweep(*settings, "verify.max_wer=0.99", base=VERIFIED)
    assert (allowed["verification"], allowed["fallback_reasons"]) == ("passed", None), allowed["error"]


def test_int8_keeps_in_float_the_layers_that_the_words_need():
    model = [*writer(), *ENGINE, prompt_file(24), "precision=int8_dynamic"]
    net = pytest.importorskip("transformers").GPT2LMHeadModel.from_pretrained("GPT2LMHeadModel")
    with torch.no_grad():  # One activation that nothing reads is so large that int8 rounds all others to zero.
        net.transformer.h[1].mlp.c_fc.bias[0] = 1e4
        net.transformer.h[1].mlp.c_proj.weight[0] = 0
    net.save_pretrained("GPT2LMHeadModel")
    plain = built("generate", *model).program.columns()
    assert (plain["compute_type"], plain["layers_by_type"], plain["float_layers"]) == ("int8", {"int8": 9}, [])

    repaired = built("generate", *model, "verify.max_wer=0.3").program.columns()
    assert repaired["float_layers"] == ["transformer.h.1.mlp.c_proj"]
    assert repaired["layers_by_type"] == {"int8": 8, "fp32": 1}

    with pytest.raises(ValueError, match="lm_head"):
        built("generate", *model, "precision.float_layers=[lm_heat]")


@pytest.mark.slow
def test_its_export_runs_without_bench_runner(sweep, cli):
    (row,) = sweep(*writer(), *ENGINE, prompt_file(6), base=VERIFIED)
    assert (row["verification"], row["text_agreement"]) == ("passed", 1), row["error"]
    claim = json.loads(cli("export", row["signature"], "--out", "out", "--format", "json", *BRIEFLY).out)
    assert (claim["text_agreement"], claim["fast_call_share"]) == (1, 1)
    alone("""
        net = model.load()
        prompt = torch.tensor([[7, 9, 30]])
        for options in ({}, {"do_sample": True}):
            torch.manual_seed(0)
            tokens = net.generate(prompt, max_new_tokens=9, **options)
            plain = original()
            torch.manual_seed(0)
            assert torch.equal(tokens, plain.generate(prompt, max_new_tokens=9, **options))
        assert model.calls(net)["fast"] == 1
    """)


@pytest.mark.slow
@needs_espeak
@needs("soundfile", "scipy")
def test_whisper_tiny_has_the_same_words_and_timestamps(on_hub, tmp_path):
    import soundfile
    import transformers
    from scipy.signal import resample_poly

    from bench_runner.backends.ctranslate2.conversion import convert
    from bench_runner.backends.ctranslate2.in_ctranslate2 import CTranslate2Engine

    name = "openai/whisper-tiny"
    on_hub(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    convert(model, tmp_path)
    engine = CTranslate2Engine(tmp_path, "float32", "cpu")
    engine.allow_on_trial(may_change_words=True)

    def features(file, **options):
        audio, rate = soundfile.read(file, dtype="float32")
        audio = resample_poly(audio, 16000, rate)
        return dict(extractor(audio, sampling_rate=16000, return_tensors="pt", **options))

    texts = sentences(6, part=0)
    short, long = write_speech("clips", [texts[0], " ".join(texts)])
    whole = features(long, truncation=False, padding="longest") | {"return_timestamps": True}
    assert whole["input_features"].shape[-1] > 3000
    for call in (features(short), features(short) | {"num_beams": 5, "language": "en"}, whole):
        assert torch.equal(engine.generate(model, (), call), model.generate(**call))
