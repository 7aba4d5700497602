"""An export's `apply` replaces `generate`, and gives the model's own code each call that it does not stand for."""

import contextlib
import copy
import functools
import io
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench_runner.devices.cpu import Cpu
from bench_runner.exporting.decoding import settle_beams
from bench_runner.exporting.other_ways import applied_copy
from bench_runner.exporting.pipeline_defaults import PipelineDefaults
from bench_runner.models.checkpoints.mapped_weights import offsets_of
from bench_runner.portable.decoding import Decoding
from tests.backends.generators import multilingual_whisper, recordings
from tests.exporting.launching import our_lines, python
from tests.exporting.written import written
from tests.generation.writers import prompt_file, writer
from tests.harness import config_of, needs, write

pytestmark = needs("transformers", "jiwer")
PROMPT = {"input_ids": torch.tensor([[9, 17, 33]]), "attention_mask": torch.ones(1, 3).long(), "max_new_tokens": 6}
WHISPER = """
import transformers
def build():
    return transformers.WhisperForConditionalGeneration.from_pretrained("whisper")
"""
TRANSCRIBING = """
import torch, transformers
net = transformers.WhisperForConditionalGeneration.from_pretrained("whisper")
other = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
for call in torch.load("calls.pt")[:3]:
    print(net.generate(**call).tolist())
"""


@pytest.fixture(scope="module")
def text_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    with contextlib.chdir(folder):
        return written("fast", *writer(), "suite=generate", "suite.generate.new_tokens=4", prompt_file(3))


@pytest.fixture
def net(text_export):
    import transformers

    return transformers.GPT2LMHeadModel.from_pretrained(text_export.HERE.parent / "GPT2LMHeadModel")


def own(net, **options):
    return type(net).generate(net, **PROMPT | options)


def test_a_pipeline_keeps_its_texts_and_its_forward(text_export, net):
    import transformers

    pipe = transformers.pipeline("text-generation", net, tokenizer=net.name_or_path, max_new_tokens=6)
    torch.manual_seed(1)
    expected = [pipe("w9 w17", do_sample=False), pipe("w9 w17")]
    assert text_export.apply(pipe) is pipe
    torch.manual_seed(1)
    assert [pipe("w9 w17", do_sample=False), pipe("w9 w17")] == expected
    assert "forward" not in vars(net) and net(PROMPT["input_ids"]).logits.requires_grad
    assert text_export.calls(pipe) == {"fast": 2, "original": 0, "reasons": {}}
    assert "generate" not in vars(text_export.remove(pipe).model)


def test_an_edited_generation_config_holds(text_export, net):
    plain = own(net)
    text_export.apply(net)
    net.generation_config.suppress_tokens = plain[0, 3:].tolist()
    assert torch.equal(net.generate(**PROMPT), own(net)) and not torch.equal(own(net), plain)
    assert text_export.calls(net)["fast"] == 1


def test_a_model_in_16_bits_keeps_its_own_words(tmp_path):
    import transformers

    model = writer()
    transformers.GPT2LMHeadModel.from_pretrained("GPT2LMHeadModel").bfloat16().save_pretrained("GPT2LMHeadModel")
    settings = [*model, "suite=generate", "suite.generate.new_tokens=4", prompt_file(3)]
    net = transformers.GPT2LMHeadModel.from_pretrained("GPT2LMHeadModel")
    strict = written("strict", *settings)
    with pytest.warns(UserWarning, match="dtype=torch.float32"):
        assert torch.equal(strict.apply(net).generate(**PROMPT), own(net))
    in_fp32 = transformers.GPT2LMHeadModel.from_pretrained("GPT2LMHeadModel", dtype=torch.float32)
    for fast in (strict.apply(in_fp32), strict.load()):
        assert torch.equal(fast.generate(**PROMPT), own(in_fp32)) and strict.calls(fast)["fast"] == 1
    lenient = written("lenient", *settings, "verify.max_wer=0.1")
    lenient.apply(net).generate(**PROMPT)
    assert lenient.calls(net)["fast"] == 1


def test_another_model_is_refused(text_export, net):
    other = copy.deepcopy(net)
    other.transformer.h[0].mlp.act = torch.nn.ReLU()
    net.lm_head.weight.data[5, 5] += 1
    for model in (net, other):
        with pytest.raises(ValueError, match="not the model that was exported"):
            text_export.apply(model)
        assert "generate" not in vars(model)


@contextlib.contextmanager
def attribute(holder, name, value):
    before = dict(vars(holder))
    setattr(holder, name, value)
    yield
    del vars(holder)[name]
    vars(holder).update(before)


@contextlib.contextmanager
def changed(change, undo):
    change()
    yield
    undo()


CHANGES = {
    "training": lambda net: changed(net.train, net.eval),
    "weight": lambda net: changed(*[torch.no_grad()(net.transformer.ln_f.weight.neg_)] * 2),
    "type": lambda net: changed(net.double, net.float),
    "setting": lambda net: attribute(net.transformer.ln_f, "eps", 9.0),
    "inner hook": lambda net: net.transformer.ln_f.register_forward_hook(lambda _, x, y: -y),
    "own hook": lambda net: net.register_forward_hook(lambda *_: None),
    "forward": lambda net: attribute(net, "forward", functools.wraps(net.forward)(functools.partial(net.forward))),
    "step": lambda net: attribute(net, "_get_logits_processor", functools.partial(net._get_logits_processor)),
    "autocast": lambda net: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_models_own_code_runs_until_it_is_undone(text_export, net, change):
    text_export.apply(net)
    with CHANGES[change](net), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(0)
            tokens = net.generate(**PROMPT)
        torch.manual_seed(0)
        assert torch.equal(tokens, own(net))
    assert sum("no speed-up" in str(warning.message) for warning in warned) == 1
    assert torch.equal(net.generate(**PROMPT), own(net))
    calls = text_export.calls(net)
    assert (calls["fast"], list(calls["reasons"].values())) == (1, [2])


@pytest.mark.slow
def test_a_call_whose_steps_miss_their_graph_is_not_counted_as_fast(monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, mode, **options: compile_with(code, backend="eager", **options))
    settings = ["suite=generate", "suite.generate.new_tokens=4", "optimize=compile", prompt_file(3)]
    export = written("fast", *writer(n_layer=1), *settings)
    net = export.load()
    switch = torch.use_deterministic_algorithms
    with changed(lambda: switch(True), lambda: switch(False)), pytest.warns(UserWarning, match="switches have changed"):
        assert torch.equal(net.generate(**PROMPT, min_new_tokens=6), own(net, min_new_tokens=6))
    net.generate(**PROMPT, min_new_tokens=6)
    calls = export.calls(net)
    assert (calls["fast"], calls["original"]) == (1, 1)


def test_a_generate_of_the_users_own_is_never_skipped(text_export, net):
    class Reversing(type(net)):
        def generate(self, **kwargs):
            return super().generate(**kwargs).flip(1)

    subclassed = Reversing.from_pretrained(net.name_or_path)
    net.generate = functools.partial(net.generate, repetition_penalty=5.0)
    for model in (net, subclassed):
        expected = model.generate(**PROMPT)
        with pytest.warns(UserWarning, match="generate of its own"):
            assert torch.equal(text_export.apply(model).generate(**PROMPT), expected)


def test_copies_threads_and_a_second_apply(text_export, net):
    expected = own(net)
    text_export.apply(text_export.apply(net))
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: torch.equal(net.generate(**PROMPT), expected), range(6)))
    saved = io.BytesIO()
    torch.save(net, saved)
    assert b"support_" not in saved.getvalue()
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert twin.generate.__self__ is twin
        assert torch.equal(text_export.apply(twin).generate(**PROMPT), expected)
        assert text_export.calls(twin)["fast"] == 1
    assert text_export.calls(net) == {"fast": 6, "original": 0, "reasons": {}}


def test_a_wrong_call_raises_as_in_the_models_own_code_and_a_streamer_is_fed_once(text_export, net):
    text_export.apply(net)
    with pytest.raises(ValueError, match="no_such_option"):
        net.generate(**PROMPT, no_such_option=1)
    fed = []
    streamer = SimpleNamespace(put=fed.append, end=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net.generate(**PROMPT, min_new_tokens=6, streamer=streamer)
    assert len(fed) == 1 + 6


@pytest.fixture(scope="module")
def speech_export(tmp_path_factory):
    pytest.importorskip("ctranslate2")
    with contextlib.chdir(tmp_path_factory.mktemp("speech")):
        multilingual_whisper().save_pretrained("whisper")
        write("whisper_net.py", WHISPER)
        write("transcribe.py", TRANSCRIBING)
        torch.save([recordings(40, seed=seed) for seed in range(4)], "calls.pt")
        model = ["model=custom", "model.target=whisper_net.py:build", "verify.input=calls.pt"]
        return written("fast", *model, "suite=generate", "optimize=ctranslate2")


def test_run_py_has_whispers_first_call_in_the_engine(speech_export):
    net = speech_export.storage.read(speech_export.HERE / "original.pt")
    with contextlib.chdir(speech_export.HERE.parent):
        done = python("fast/run.py", "transcribe.py")
    assert our_lines(done) == ["run.py: 3 of 3 calls were fast."], done.stderr
    expected = [net.generate(**recordings(40, seed=seed)).tolist() for seed in range(3)]
    assert list(map(json.loads, done.stdout.splitlines())) == expected


def takes_beams(export, **options):
    net = export.load()
    with warnings.catch_warnings(action="ignore"):
        net.generate(**recordings(40), num_beams=5, **options)
    return export.calls(net)["fast"] == 1


def beam_trial(export, config):
    Decoding().save(export.HERE)
    assert not takes_beams(export)
    net = export.load()
    side = SimpleNamespace(module=net, device=Cpu(), config=config, tokenizer=None)
    side.generate = lambda call: net.generate(**call[1])
    with warnings.catch_warnings(action="ignore"):
        return PipelineDefaults(side, [((), recordings(40))]).try_beams(Decoding())


@pytest.mark.parametrize(("word_error", "speedup", "is_taken"), [(0.01, 2, True), (0.1, 2, False), (0, 0.5, False)])
def test_beams_are_taken_only_once_their_words_hold(speech_export, word_error, speedup, is_taken):
    config = config_of(*writer(), "suite=generate", prompt_file(), "verify.max_wer=0.05")
    trial = beam_trial(speech_export, config)
    assert (trial["calls"], trial["problem"]) == (1, None)

    trial["columns"] = {"text_agreement": 1 - word_error, "word_error": word_error, "verified_texts": 100}
    trial["baseline_time_s"] = speedup * trial["time_s"]
    settle_beams(speech_export.HERE, {"approximated": [], "beams": trial}, config, preparation_s=0.0)
    assert takes_beams(speech_export) == is_taken == (trial["problem"] is None)
    assert not takes_beams(speech_export, return_timestamps=True)


def test_with_no_loss_allowed_whispers_beams_stay_out_of_ctranslate2(speech_export):
    config = config_of(*writer(), "suite=generate", prompt_file())
    trial = beam_trial(speech_export, config)
    assert "can give other words" in trial["problem"]
    settle_beams(speech_export.HERE, {"approximated": [], "beams": trial}, config, preparation_s=0.0)
    assert not takes_beams(speech_export)


def test_measured_beams_are_left_to_the_proof(speech_export):
    with contextlib.chdir(speech_export.HERE.parent):
        model = ["model=custom", "model.target=whisper_net.py:build", "verify.input=calls.pt", "suite=generate"]
        beams = ["+suite.generate.kwargs.num_beams=2", "verify.max_wer=0.05"]
        export = written("beams", *model, "optimize=ctranslate2", *beams)
    assert takes_beams(export) and not takes_beams(export, no_repeat_ngram_size=2)
    Path(export.HERE, "decoding.json").unlink()
    with pytest.raises(OSError, match=r"decoding\.json is missing"):
        export.load()


def test_a_claim_is_timed_on_weights_that_are_aligned_as_the_users():
    import transformers
    from safetensors.torch import load_file, save_file

    model = writer()
    file = "GPT2LMHeadModel/model.safetensors"
    weights = {name: x.clone() for name, x in load_file(file).items()}
    save_file(weights, file, {"format": "pt", "note": "moves the weights"})
    net = transformers.GPT2LMHeadModel.from_pretrained("GPT2LMHeadModel")
    export = written("fast", *model, "suite=generate", "suite.generate.new_tokens=4", prompt_file(3))
    timed = applied_copy(vars(export), export.HERE)
    assert offsets_of(timed) == offsets_of(net) != offsets_of(export.load())
    assert torch.equal(timed.generate(**PROMPT), own(net))
