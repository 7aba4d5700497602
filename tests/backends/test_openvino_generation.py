"""OpenVINO's engine against transformers' own tokens, on narrow models with random weights."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.context import Context
from bench_runner.backends.generation import GenerationWork
from bench_runner.devices.cpu import Cpu
from bench_runner.portable import switches
from bench_runner.portable.generation import Engine
from bench_runner.status import NotFast, Unsupported
from tests.generation.writers import prompt_file, writer
from tests.harness import config_of

pytest.importorskip("torch", minversion="2.11")
pytest.importorskip("openvino")
transformers = pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.slow

TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = {"d_model": 32, "decoder_ffn_dim": 48, "decoder_layers": 1, "decoder_attention_heads": 4}
ENCODER = {"encoder_ffn_dim": 48, "encoder_layers": 1, "encoder_attention_heads": 4}
WINDOW = 100  # Whisper's frames
WHISPER_TOKENS = {
    "decoder_start_token_id": 60,
    "eos_token_id": 59,
    "pad_token_id": 59,
    "lang_to_id": {"<|en|>": 61, "<|de|>": 62, "<|fr|>": 63},
    "task_to_id": {"translate": 64, "transcribe": 65},
    "prev_sot_token_id": 66,
    "no_timestamps_token_id": 68,
    "is_multilingual": True,
    "suppress_tokens": [69],  # the time 0, from which a random model would never go on
    "max_length": 24,
}
NAMES = ["gpt2", "mistral", "t5", "whisper", "trocr"]
CHECKPOINTS = {"mistral": torch.bfloat16, "whisper": torch.float16}  # the types that their weights come from


def untrained(name):
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=48)
        )
    if name == "mistral":
        config = transformers.MistralConfig(**TOKENS, **LAYERS, num_key_value_heads=2, sliding_window=6)
        return transformers.MistralForCausalLM(config)
    if name == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        return transformers.T5ForConditionalGeneration(
            transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=0)
        )
    if name == "whisper":
        sizes = {"num_mel_bins": 8, "max_source_positions": WINDOW // 2, "max_target_positions": 64}
        config = transformers.WhisperConfig(**TOKENS, **DECODER, **ENCODER, **sizes, decoder_start_token_id=60)
        model = transformers.WhisperForConditionalGeneration(config)
        model.generation_config = transformers.GenerationConfig(**WHISPER_TOKENS)
        return model
    parts = transformers.ViTConfig(**LAYERS, image_size=16, patch_size=8), transformers.TrOCRConfig(**TOKENS, **DECODER)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts, decoder_start_token_id=1)
    return transformers.VisionEncoderDecoderModel(config)


@cache
def model_of(name):
    """Its weights are large, so that each token depends on all before it."""
    torch.manual_seed(0)
    model = untrained(name).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.3)
            if name in CHECKPOINTS:
                weight.view(-1)[0] = 1e-9  # which bf16 has, and fp16 rounds to 0
                weight.copy_(weight.to(CHECKPOINTS[name]))
    return model


def inputs_of(name, items=3, length=9, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if name == "whisper":
        return {"input_features": torch.randn(items, 8, WINDOW, generator=generator)}
    if name == "trocr":
        return {"pixel_values": torch.randn(items, 3, 16, 16, generator=generator)}
    mask = torch.ones(items, length, dtype=torch.long).triu()
    if name == "t5":
        mask = mask.flip(1)
    return {"input_ids": torch.randint(3, 96, (items, length), generator=generator) * mask, "attention_mask": mask}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Builds a program as the benchmark does. All share one job's cache."""
    from bench_runner.backends.openvino.mode import OpenVinoMode

    folder = tmp_path_factory.mktemp("job")

    def build(name, *overrides, model=None, word_error=None, user="first"):
        mode = OpenVinoMode(config_of("optimize=openvino", *overrides), "cpu")
        job = ArtifactCache(folder, user)
        mode.context = Context(Cpu(), job, job, "code", None, lambda example: [], str(overrides))
        calls = [((), inputs_of(name))]
        work = GenerationWork(calls, has_static_cache=False, calibration=lambda: calls, word_error=word_error)
        return mode.build_generation(model or model_of(name), work)

    return build


@pytest.fixture(scope="module")
def engine_of(build):
    return cache(lambda name: build(name).engine)


def generated(engine, name, kwargs):
    torch.manual_seed(1)
    return engine.generate(model_of(name), (), kwargs)


def assert_same_tokens(engine, name, kwargs):
    expected = generated(Engine(), name, kwargs)
    assert len(expected.unique()) > 2
    assert generated(engine, name, kwargs).tolist() == expected.tolist()


OPTIONS = [
    {},
    {"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 2},
    {"num_beams": 3, "num_return_sequences": 2, "early_stopping": True},
    {"do_sample": True, "temperature": 0.9, "top_p": 0.95, "num_return_sequences": 2},
    {"repetition_penalty": 1.5, "suppress_tokens": [5, 69], "forced_eos_token_id": 2, "min_new_tokens": 4},
    {"use_cache": False},
    {"use_cache": False, "num_beams": 2},
    {"cache_implementation": "static"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_an_option_gives_the_models_own_tokens(engine_of, name, options):
    assert_same_tokens(engine_of(name), name, inputs_of(name) | {"max_new_tokens": 12} | options)


@pytest.mark.parametrize(("items", "length"), [(1, 1), (1, 30), (5, 6)])
@pytest.mark.parametrize("name", NAMES)
def test_fp32_gives_the_models_logits_at_any_size(engine_of, name, items, length):
    arguments = model_of(name), inputs_of(name, items, length), torch.arange(10, 24).repeat(items, 1)
    actual = engine_of(name).logits_along(*arguments)
    torch.testing.assert_close(actual, Engine().logits_along(*arguments), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": ["de", "fr"], "task": "translate", "num_beams": 3},
        {"condition_on_prev_tokens": True, "prompt_ids": torch.tensor([66, 7, 8])},
        {"temperature": (0.0, 0.7), "logprob_threshold": -1.0, "no_speech_threshold": 0.001},
    ],
    ids=str,
)
def test_whisper_transcribes_long_recordings_of_two_lengths(engine_of, options):
    features = torch.randn(2, 8, 330, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(330) < torch.tensor([[330], [170]])).long()
    kwargs = {"input_features": features, "attention_mask": mask, "return_timestamps": True} | options
    assert_same_tokens(engine_of("whisper"), "whisper", kwargs)


def layers_in(compiled, kind):
    return [op for op in compiled.get_runtime_model().get_ops() if op.get_rt_info()["layerType"].astype(str) == kind]


@pytest.mark.parametrize(("name", "layers"), [("gpt2", 2), ("mistral", 1), ("t5", 2), ("whisper", 1)])
def test_attention_is_fused_with_its_cache(engine_of, name, layers):
    assert len(layers_in(engine_of(name).decoder, "ScaledDotProductAttention")) == layers


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.parametrize(("name", "stored"), [("gpt2", "f32"), ("mistral", "bf16"), ("whisper", "f16")])
def test_weights_are_read_in_the_least_type_that_holds_them_and_computed_in_fp32(build, name, stored):
    program = build(name)
    products = layers_in(program.engine.decoder, "FullyConnected")
    assert {op.input(1).get_element_type().get_type_name() for op in products} == {stored}
    assert program.columns()["layers_by_type"].keys() == {"fp32"}


@pytest.mark.parametrize(("name", "layer"), [("mistral", "lm_head"), ("whisper", "model.decoder.layers.0.fc1")])
def test_int8_spares_a_layer_that_is_stored_in_16_bits(build, name, layer):
    whole = build(name, "precision=int8_weights").columns()["layers_by_type"]
    spared = build(name, "precision=int8_weights", f"precision.float_layers=[{layer}]").columns()["layers_by_type"]
    assert spared == {"int8_weights": whole["int8_weights"] - 1, "fp32": whole["fp32"] + 1}


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_and_a_criterion_see_each_token(engine_of):
    streams = []
    for engine in (engine_of("gpt2"), Engine()):
        streams.append(Streamer())
        criteria = transformers.StoppingCriteriaList([lambda tokens, _: torch.tensor([tokens.shape[1] == 13])])
        generated(engine, "gpt2", inputs_of("gpt2", 1) | {"streamer": streams[-1], "stopping_criteria": criteria})
    assert streams[0] == streams[1] and len(streams[0]) == 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"output_attentions": True}),
        ("gpt2", {"generation_config": transformers.GenerationConfig(output_hidden_states=True)}),
        ("gpt2", {"past_key_values": transformers.DynamicCache()}),
        ("gpt2", {"inputs_embeds": torch.zeros(3, 9, 32)}),
        ("gpt2", {"prompt_lookup_num_tokens": 3}),
        ("gpt2", {"guidance_scale": 2.0}),
        ("gpt2", {"cache_implementation": "quantized"}),
        ("gpt2", {"an_option_of_a_later_release": 1}),
        ("gpt2", {"max_new_tokens": 41}),
        ("gpt2", {"input_ids": torch.full((3, 9), 96)}),
        ("t5", {"input_ids": torch.full((3, 9), -1)}),
        ("whisper", {"return_token_timestamps": True}),
        ("trocr", {"pixel_values": torch.zeros(1, 3, 24, 24)}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_call_that_needs_more_than_logits_is_refused_before_any_effect(engine_of, name, options):
    engine = engine_of(name)
    streamer = Streamer()
    kwargs = inputs_of(name) | {"do_sample": True, "streamer": streamer} | options
    state = torch.get_rng_state()
    with pytest.raises(NotFast):
        engine.generate(model_of(name), (), kwargs)
    assert not streamer and torch.equal(torch.get_rng_state(), state)


def test_the_last_position_is_taken(engine_of):
    assert_same_tokens(engine_of("gpt2"), "gpt2", inputs_of("gpt2") | {"min_new_tokens": 40, "max_new_tokens": 40})


@pytest.mark.parametrize("name", ["gpt2", "whisper"])
def test_threads_share_an_engine_that_reads_none_of_the_models_weights(engine_of, name):
    engine = engine_of(name)
    calls = [inputs_of(name, 1 + seed % 3, seed=seed) | {"num_beams": 1 + seed % 2} for seed in range(8)]
    expected = [model_of(name).generate(**call).tolist() for call in calls]
    emptied = copy.deepcopy(model_of(name))
    for weight in emptied.parameters():
        weight.fill_(torch.nan)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda call: engine.generate(emptied, (), call).tolist(), calls)) == expected


def test_torch_has_one_thread_only_within_a_call(engine_of):
    engine = engine_of("gpt2")
    seen = set()

    def look(_, scores):
        with ThreadPoolExecutor(1) as other:
            seen.add((torch.get_num_threads(), other.submit(torch.get_num_threads).result()))
        return scores

    with switches.threads(2):
        generated(engine, "gpt2", inputs_of("gpt2") | {"logits_processor": transformers.LogitsProcessorList([look])})
        assert torch.get_num_threads() == 2
    assert seen == {(1, 2)}


@pytest.mark.parametrize(
    "config",
    [
        transformers.MambaConfig(**TOKENS, hidden_size=16, num_hidden_layers=1),
        transformers.LlamaConfig(**TOKENS, **LAYERS, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    ],
    ids=["mamba", "dynamic rope"],
)
def test_an_architecture_that_it_lacks_is_refused_without_converting(build, config, monkeypatch):
    monkeypatch.delattr(ArtifactCache, "get")
    with pytest.raises(Unsupported, match="cannot generate"):
        build("gpt2", model=transformers.AutoModelForCausalLM.from_config(config).eval())


def test_a_branch_on_a_size_that_the_trace_fixed_is_found(build):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS, n_embd=16, n_layer=1, n_head=2)).eval()
    model.transformer.ln_f.register_forward_hook(lambda _, inputs, x: -x if x.shape[1] == 1 else x)
    with pytest.raises(Unsupported, match="logits are off"):
        build("gpt2", model=model)


def test_int8_weights_share_the_conversion_and_spare_the_named_layers(build):
    assert build("gpt2").columns()["layers_by_type"].keys() == {"fp32"}
    whole = build("gpt2", "precision=int8_weights", user="second")
    assert whole.columns()["export_reused"] and whole.columns()["layers_by_type"]["int8_weights"] == 9
    named = ["lm_head", "transformer.h.0.mlp.c_fc"]
    spared = build("gpt2", "precision=int8_weights", f"precision.float_layers={named}").columns()
    assert spared["float_layers"] == named and spared["layers_by_type"]["int8_weights"] == 7
    with pytest.raises(ValueError, match="no layer lm_haed"):
        build("gpt2", "precision=int8_weights", "precision.float_layers=[lm_haed]")


def test_a_limit_on_the_words_keeps_the_sensitive_layer_in_float(build):
    model = copy.deepcopy(model_of("gpt2"))
    # One feature is always 0, so its huge weights do nothing but make int8's steps coarse.
    layer = model.transformer.h[1]
    layer.ln_2.weight[0] = layer.ln_2.bias[0] = 0
    layer.mlp.c_fc.weight[0] = 300
    layer.mlp.c_fc.weight[0, ::2] = -300
    arguments = model, inputs_of("gpt2"), torch.arange(10, 24).repeat(3, 1)
    tokens = Engine().logits_along(*arguments).argmax(-1)

    def word_error(engine):
        return float((engine.logits_along(*arguments).argmax(-1) != tokens).float().mean())

    unlimited = build("gpt2", "precision=int8_weights", model=model, word_error=word_error)
    assert unlimited.columns()["float_layers"] == [] and word_error(unlimited.engine) > 0.2
    limit = ["suite=generate", *writer(), prompt_file(), "verify.max_wer=0.2"]
    limited = build("gpt2", "precision=int8_weights", *limit, model=model, word_error=word_error)
    assert limited.columns()["float_layers"] == ["transformer.h.1.mlp.c_fc"] and word_error(limited.engine) <= 0.2
