"""CTranslate2's engine gives the tokens that transformers does, or refuses the call."""

import copy
import multiprocessing
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

pytest.importorskip("ctranslate2")
transformers = pytest.importorskip("transformers")

from bench_runner.backends.ctranslate2.architectures import check_code  # noqa: E402
from bench_runner.backends.ctranslate2.conversion import convert  # noqa: E402
from bench_runner.backends.ctranslate2.in_ctranslate2 import CTranslate2Engine  # noqa: E402
from bench_runner.backends.ctranslate2.quantization import Int8, largest_weight, linear_layers  # noqa: E402
from bench_runner.portable.generation import BEAMS, Engine  # noqa: E402
from bench_runner.status import NotFast, Unsupported  # noqa: E402
from tests.backends import generators  # noqa: E402
from tests.backends.generators import inputs_for, prompts, random_model, recordings  # noqa: E402

GPT2, LLAMA = "GPT2LMHeadModel", "LlamaForCausalLM"
T5, BART, WHISPER = "T5ForConditionalGeneration", "BartForConditionalGeneration", "multilingual"
FORCED = torch.randint(8, 28, (3, 20), generator=torch.Generator().manual_seed(0))


def engine_of(model, compute_type="float32", float_layers=(), **options):
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    check_code(model)
    if compute_type == "int8_float32":
        convert(model, folder, int8=Int8(largest_weight("cpu"), float_layers))
    else:
        convert(model, folder, compute_type)
    engine = CTranslate2Engine(folder, compute_type, "cpu", **options)
    engine.proven = engine.approximates
    return engine


@cache
def built(name):
    model = generators.multilingual_whisper() if name == WHISPER else random_model(name)
    return model, engine_of(model)


def both(name, call):
    model, engine = built(name)
    return engine.generate(model, (), call), model.generate(**call)


def assert_same(name, call):
    fast, own = both(name, call)
    assert fast.tolist() == own.tolist()
    assert fast.dtype == own.dtype
    return own


def error_of(engine, model, inputs):
    right = Engine().logits_along(model, inputs, FORCED)
    return float((engine.logits_along(model, inputs, FORCED) - right).norm() / right.norm())


def common_tokens(name, inputs):
    """Returns the tokens that the model likes to generate, so that a rule about them changes its text."""
    new = built(name)[0].generate(**inputs | {"max_new_tokens": 12})[:, -11:]
    counts = new.flatten().bincount(minlength=generators.VOCABULARY)
    counts[:3] = 0
    return counts.argsort(descending=True, stable=True)[:3].tolist()


@pytest.mark.parametrize("name", [*generators.SIZES, WHISPER])
def test_each_architecture_has_its_own_logits_and_tokens(name):
    model, engine = built(name)
    inputs = inputs_for(model, 9, 4, 1)
    assert error_of(engine, model, inputs) < 2e-5
    assert_same(name, inputs | {"max_new_tokens": 16})


# Each takes the model's three most common tokens.
GREEDY_OPTIONS = {
    "max_length": lambda a, b, c: {"max_length": 17, "max_new_tokens": None},
    "one token": lambda a, b, c: {"max_new_tokens": 1},
    "end": lambda a, b, c: {"eos_token_id": b},
    "ends and padding": lambda a, b, c: {"eos_token_id": [b, c], "pad_token_id": 63},
    "fixed length": lambda a, b, c: {"eos_token_id": a, "min_new_tokens": 12},
    "min_new_tokens": lambda a, b, c: {"eos_token_id": a, "min_new_tokens": 5},
    "min_length": lambda a, b, c: {"eos_token_id": a, "min_length": 11},
    "suppress_tokens": lambda a, b, c: {"suppress_tokens": [a, b]},
    "bad words": lambda a, b, c: {"bad_words_ids": [[b], [a, a], [c, c, c]]},
    "forced_eos": lambda a, b, c: {"forced_eos_token_id": 2},
    "forced and ended": lambda a, b, c: {"forced_bos_token_id": 7, "forced_eos_token_id": b, "eos_token_id": b},
    "forced_bos and least": lambda a, b, c: {"forced_bos_token_id": 7, "eos_token_id": a, "min_new_tokens": 4},
    "all forced": lambda a, b, c: {"forced_bos_token_id": 7, "forced_eos_token_id": 2, "max_new_tokens": 1},
}


@pytest.mark.parametrize("name", [GPT2, LLAMA, T5, BART])
@pytest.mark.parametrize("option", GREEDY_OPTIONS)
def test_a_greedy_option_changes_the_text_as_in_transformers(name, option):
    inputs = inputs_for(built(name)[0], 9, 6, 3)
    plain = inputs | {"max_new_tokens": 12}
    own = assert_same(name, plain | GREEDY_OPTIONS[option](*common_tokens(name, inputs)))
    assert own.tolist() != built(name)[0].generate(**plain).tolist()


@pytest.mark.parametrize("name", [GPT2, LLAMA, T5, WHISPER])
@pytest.mark.parametrize(
    "option",
    [{"repetition_penalty": 1.6}, {"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 2}],
    ids=str,
)
def test_a_rule_that_counts_the_prompt_is_right_or_refused(name, option):
    refused = 0
    for seed in range(8):
        call = inputs_for(built(name)[0], 10, 7, seed=seed) | option | {"max_new_tokens": 12}
        try:
            assert_same(name, call)
        except NotFast:
            refused += 1
    assert refused <= 5


def test_a_pick_that_transformers_would_not_make_is_refused():
    model, engine = built(GPT2)
    call = prompts(6) | {"max_new_tokens": 4}
    first = int(model.generate(**call)[0, 6])
    with pytest.raises(NotFast, match="begin_suppress_tokens"):
        engine.generate(model, (), call | {"begin_suppress_tokens": [first]})
    assert_same(GPT2, call | {"begin_suppress_tokens": [first + 1]})


def test_a_decoder_may_start_from_the_users_tokens():
    start = torch.tensor([[0, 9, 11], [0, 5, 8]])
    call = prompts(8, 5, side="right") | {"decoder_input_ids": start, "max_new_tokens": 8, "no_repeat_ngram_size": 2}
    assert_same(T5, call)


def test_a_model_without_an_end_token_goes_on_to_the_last():
    model = random_model(LLAMA, eos_token_id=None)
    call = prompts(5) | {"max_new_tokens": 6, "min_new_tokens": 6}
    assert torch.equal(engine_of(model).generate(model, (), call), model.generate(**call))


@pytest.mark.parametrize("name", [GPT2, T5, BART])
@pytest.mark.parametrize(
    "option",
    [
        {},
        {"length_penalty": 2.0, "num_return_sequences": 3},
        {"length_penalty": 0.0, "num_return_sequences": 2},
        {"length_penalty": -1.0, "pad_token_id": 63},
    ],
    ids=str,
)
def test_beams_that_stop_early_rank_as_in_transformers(name, option):
    for seed in range(3):
        inputs = inputs_for(built(name)[0], 7, 7, seed=seed)
        end = common_tokens(name, inputs)[1]
        assert_same(
            name, inputs | option | {"num_beams": 3, "early_stopping": True, "eos_token_id": end, "max_new_tokens": 10}
        )


@pytest.mark.parametrize("name", [GPT2, T5, BART])
def test_beams_take_forced_tokens(name):
    for seed in range(3):
        inputs = inputs_for(built(name)[0], 7, 4, seed=seed) | {"num_beams": 3, "max_new_tokens": 10}
        assert_same(name, inputs | {"forced_bos_token_id": 7, "forced_eos_token_id": 2})


def test_beams_go_on_after_the_first_few_have_ended():
    model, _ = built(GPT2)
    same_as_own = 0
    same_as_early = 0
    for seed in range(12):
        inputs = prompts(7, seed=seed)
        call = inputs | {"num_beams": 3, "max_new_tokens": 24, "eos_token_id": common_tokens(GPT2, inputs)[0]}
        fast, own = both(GPT2, call)
        early = model.generate(**call, early_stopping=True)
        if not torch.equal(own, early):
            same_as_own += torch.equal(fast, own)
            same_as_early += torch.equal(fast, early)
    assert same_as_own > same_as_early


def test_beams_wait_for_their_proof():
    model, engine = built(T5)
    engine = copy.copy(engine)
    engine.proven = ()
    call = prompts(6) | {"num_beams": 2, "early_stopping": True, "max_new_tokens": 6}
    with pytest.raises(NotFast, match="num_beams"):
        engine.generate(model, (), call)
    engine.proven = (BEAMS,)
    assert torch.equal(engine.generate(model, (), call), model.generate(**call))


BANS = {"no_repeat_ngram_size": 2, "min_new_tokens": 4, "suppress_tokens": [9]}


@pytest.mark.parametrize(
    ("name", "option", "named"),
    [
        (T5, {"early_stopping": False}, "without early_stopping"),
        (T5, {"no_repeat_ngram_size": 2}, "with no_repeat_ngram_size"),
        (T5, {"min_new_tokens": 4}, "with a least length"),
        (T5, {"suppress_tokens": [9]}, "with suppressed tokens"),
        (GPT2, {"bad_words_ids": [[9, 10]]}, "with suppressed tokens or bad words"),
        (WHISPER, {"return_timestamps": True}, "with timestamps"),
        (WHISPER, {"suppress_tokens": [21]}, "with suppressed tokens"),
    ],
    ids=str,
)
def test_beams_that_can_give_other_words_are_tried_only_if_a_loss_is_allowed(name, option, named):
    model, engine = built(name)
    engine = copy.copy(engine)
    call = inputs_for(model, 7) | {"num_beams": 3, "early_stopping": True, "max_new_tokens": 8} | option
    engine.allow_on_trial(may_change_words=False)
    with pytest.raises(NotFast, match=f"other words for num_beams {named}"):
        engine.generate(model, (), call)
    engine.allow_on_trial(may_change_words=True)
    assert engine.generate(model, (), call).numel()


@pytest.mark.parametrize("option", [{}, BANS | {"renormalize_logits": True}], ids=str)
def test_other_beams_are_tried_with_no_loss_allowed(option):
    model, engine = built(T5)
    engine = copy.copy(engine)
    engine.allow_on_trial(may_change_words=False)
    call = inputs_for(model, 7) | {"num_beams": 3, "early_stopping": True, "max_new_tokens": 8} | option
    assert torch.equal(engine.generate(model, (), call), model.generate(**call))


WHISPER_OPTIONS = [
    {"language": "de", "task": "translate"},
    {"language": ["en", "fr", "de"]},
    {"return_timestamps": True},
    {"prompt_ids": torch.tensor([generators.PREVIOUS, *range(6, 26)]), "max_new_tokens": 5},
    {"prompt_ids": torch.tensor([generators.PREVIOUS, 7, 8]), "return_timestamps": True},
    {"max_new_tokens": 9, "min_new_tokens": 9},
    {"max_new_tokens": 58, "min_new_tokens": 58},
    {"suppress_tokens": list(range(6, 20))},
    {"begin_suppress_tokens": []},
]


@pytest.mark.parametrize("option", WHISPER_OPTIONS, ids=lambda option: ",".join(option))
def test_whisper_takes_its_options(option):
    assert_same(WHISPER, recordings(40, 40, 40) | option)


@pytest.mark.parametrize(
    ("frames", "option"),
    [
        ((130, 95, 50), {}),
        ((130,), {"condition_on_prev_tokens": True}),
        ((130, 95), {"temperature": (0.0, 0.5), "compression_ratio_threshold": 50.0, "logprob_threshold": -50.0}),
    ],
)
def test_whispers_long_recordings_have_the_same_segments(frames, option):
    fast, own = both(WHISPER, recordings(*frames) | option | {"return_segments": True})

    def segments(output):
        return [[(float(s["start"]), float(s["end"]), s["tokens"].tolist()) for s in row] for row in output["segments"]]

    assert segments(fast) == segments(own)
    assert len(own["segments"][0]) > 2


def test_whisper_skips_the_same_windows_as_silent():
    lengths = set()
    for logprob, no_speech in [(-0.1, 1e-9), (-0.1, 3e-3), (-0.1, 1e-2), (-1.2, 1e-9), (-1.5, 1e-9), (-0.1, 1.0)]:
        thresholds = {"temperature": 0.0, "logprob_threshold": logprob, "no_speech_threshold": no_speech}
        lengths.add(assert_same(WHISPER, recordings(200) | thresholds).shape[1])
    assert len(lengths) > 2


def test_whispers_fallback_to_sampling_is_refused_before_a_number_is_drawn():
    model, engine = built(WHISPER)
    call = recordings(40) | {"temperature": (0.0, 0.5), "logprob_threshold": 0.0}
    state = torch.get_rng_state()
    with pytest.raises(NotFast, match="do_sample"):
        engine.generate(model, (), call)
    assert torch.equal(torch.get_rng_state(), state)


def test_whisper_detects_each_language_from_one_encoding(monkeypatch):
    _, engine = built(WHISPER)
    encode = engine.model.encode
    encoded = []
    monkeypatch.setattr(engine.model, "encode", lambda features: encoded.append(1) or encode(features))
    fast, own = both(WHISPER, recordings(*[40] * 16) | {"return_segments": True, "force_unique_generate_call": True})
    languages = [int(row[0]["result"][1]) for row in own["segments"]]
    assert [int(row[0]["result"][1]) for row in fast["segments"]] == languages
    assert len(encoded) == 1


class Streamed:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


class StopsAtLength(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.tensor([input_ids.shape[1] >= 8])


@pytest.mark.parametrize("name", [LLAMA, BART])
@pytest.mark.parametrize("option", [{}, {"forced_eos_token_id": 2}, {"stopping_criteria": [StopsAtLength()]}], ids=list)
def test_a_streamer_gets_what_transformers_would_give_it(name, option):
    model, engine = built(name)
    call = prompts(5) | option | {"max_new_tokens": 10}
    fast, own = Streamed(), Streamed()
    assert torch.equal(engine.generate(model, (), call | {"streamer": fast}), model.generate(**call, streamer=own))
    assert fast.events == own.events


def test_a_streamers_error_reaches_the_caller():
    model, engine = built(LLAMA)
    streamer = Streamed()
    streamer.put = lambda tokens: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.generate(model, (), prompts(5) | {"max_new_tokens": 3, "streamer": streamer})
    assert_same(LLAMA, prompts(5) | {"max_new_tokens": 3})


REFUSED = [
    (GPT2, {"do_sample": True}, "do_sample"),
    (GPT2, {"sequence_bias": [[[5], 2.0]]}, "sequence_bias"),
    (GPT2, {"guidance_scale": 2.0}, "guidance_scale"),
    (GPT2, {"logits_processor": [lambda ids, scores: scores]}, "logits processor"),
    (GPT2, {"prefix_allowed_tokens_fn": lambda row, ids: [5]}, "prefix_allowed_tokens_fn"),
    (GPT2, {"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
    (GPT2, {"return_dict_in_generate": True}, "return_dict_in_generate"),
    (GPT2, {"cache_implementation": "quantized"}, "cache_implementation"),
    (GPT2, {"token_type_ids": torch.ones(1, 6, dtype=torch.long)}, "token_type_ids"),
    (GPT2, {"position_ids": torch.arange(3, 9)[None]}, "position_ids"),
    (GPT2, {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}, "attention_mask"),
    (GPT2, {"input_ids": torch.tensor([[1, 2, 3, 4, 5, 64]])}, "vocabulary"),
    (GPT2, {"inputs_embeds": torch.ones(1, 6, 32)}, "inputs_embeds"),
    (GPT2, {"max_new_tokens": 80, "min_new_tokens": 80}, "more than 64 tokens"),
    (GPT2, {"repetition_penalty": 0.5}, "repetition_penalty"),
    (GPT2, {"repetition_penalty": 1.5}, "repetition_penalty"),
    ("MistralForCausalLM", {"max_new_tokens": 50}, "more than 40 tokens"),
    (T5, {"num_beams": 2, "repetition_penalty": 1.5, "streamer": None}, "repetition_penalty"),
    (T5, {"encoder_no_repeat_ngram_size": 2}, "encoder_no_repeat_ngram_size"),
    (T5, {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])}, "attention_mask"),
    (WHISPER, {"return_token_timestamps": True}, "return_token_timestamps"),
    (WHISPER, {"eos_token_id": 9}, "streamer"),
    (WHISPER, {"eos_token_id": 9, "streamer": None}, "eos_token_id"),
]


@pytest.mark.parametrize(("name", "option", "named"), REFUSED, ids=[named for *_, named in REFUSED])
def test_what_it_cannot_honour_is_refused_by_name_before_a_streamer_is_fed(name, option, named):
    model, engine = built(name)
    streamer = Streamed()
    with pytest.raises(NotFast, match=named):
        engine.generate(model, (), inputs_for(model, 6) | {"max_new_tokens": 4, "streamer": streamer} | option)
    assert not streamer.events


def test_a_text_that_ends_within_the_positions_may_have_asked_for_more():
    inputs = prompts(6)
    end = common_tokens(GPT2, inputs)[0]
    assert_same(GPT2, inputs | {"max_new_tokens": 256, "eos_token_id": end})


@pytest.mark.parametrize("name", [LLAMA, T5, WHISPER])
def test_it_reads_no_weight_and_follows_the_config_of_the_model_that_it_is_given(name):
    model, engine = built(name)
    model = copy.deepcopy(model)
    model.generation_config.max_new_tokens = 7
    inputs = inputs_for(model, 6)
    own = model.generate(**inputs)
    attributes = dict(vars(model))
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    assert torch.equal(engine.generate(model, (), inputs), own)
    assert vars(model) == attributes


@pytest.mark.parametrize("name", [GPT2, LLAMA, BART, WHISPER])
def test_named_layers_stay_in_float_and_converting_changes_nothing(name, tmp_path):
    model, _ = built(name)
    weights = copy.deepcopy(model.state_dict())
    inputs = inputs_for(model, 9, 4, 2)
    layers = linear_layers(model)
    errors = [error_of(engine_of(model, "int8_float32", kept), model, inputs) for kept in ([], layers[3:], layers)]
    assert 0.15 > errors[0] > errors[1] > errors[2]
    if model.config.tie_word_embeddings:  # Then the embeddings are in float too.
        assert errors[2] < 2e-5
    assert convert(model, tmp_path, int8=Int8(float_layers=layers))["int8"] == 0
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_type_that_the_device_lacks_is_not_replaced_by_another():
    with pytest.raises(Unsupported, match="no float16"):
        engine_of(built(GPT2)[0], "float16")


def test_loading_leaves_torchs_threads_alone():
    threads = torch.get_num_threads()
    engine_of(built(GPT2)[0], threads=threads + 2)
    assert torch.get_num_threads() == threads


def test_threads_and_forks_may_call_one_engine():
    model = random_model(T5)
    engine = engine_of(model)
    calls = [prompts(6, seed=seed) | {"max_new_tokens": 8} for seed in range(4)]
    own = [model.generate(**call).tolist() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: engine.generate(model, (), call).tolist(), calls)) == own

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(engine.generate(model, (), calls[0]).tolist()), daemon=True)
    child.start()
    assert reader.poll(60) and reader.recv() == own[0]
    child.join()


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


def with_own_forward(model):
    model.__class__ = type("Mine", (type(model),), {"forward": lambda self, **inputs: None})


CHANGES = {
    "hook": lambda model: model.lm_head.register_forward_hook(lambda *_: None),
    "adapter": lambda model: setattr(model.model.layers[0].mlp, "up_proj", Adapted(32, 48, bias=False)),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "bias": lambda model: setattr(model, "lm_head", nn.Linear(32, 64)),
    "pruned": lambda model: model.model.layers.pop(1),
    "patched": lambda model: setattr(model.model.norm, "forward", lambda x: x),
    "subclass": with_own_forward,
    "quantized": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES)
def test_a_module_that_is_not_the_stock_one_is_unsupported(change):
    model = random_model(LLAMA)
    CHANGES[change](model)
    with pytest.raises(Unsupported, match="stock layers"):
        engine_of(model)


def test_a_subclass_keeps_its_own_generate():
    class Brief(transformers.LlamaForCausalLM):
        def generate(self, **kwargs):
            return super().generate(**kwargs, max_new_tokens=3)[:, -3:]

    model = random_model(LLAMA)
    model.__class__ = Brief
    assert torch.equal(engine_of(model).generate(model, (), prompts(5)), model.generate(**prompts(5)))


@pytest.mark.parametrize("name", ["GPTNeoForCausalLM", "BartForCausalLM", "PhiForCausalLM"])
def test_an_architecture_that_it_lacks_is_unsupported(name):
    sizes = {"GPTNeoForCausalLM": {"attention_types": [[["global"], 2]]}, "BartForCausalLM": generators.SIZES[BART]}
    with pytest.raises(Unsupported, match=name):
        engine_of(random_model(name, **sizes.get(name, {})))
