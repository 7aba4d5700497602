"""`suite=generate` on real input."""

import numpy
import pytest
import torch

from bench_runner.benchmarks.generation.texts import new_tokens_of
from bench_runner.core.errors import UsageError
from bench_runner.portable.generation import InTorch
from bench_runner.status import NotFast, Unsupported
from tests.generation.writers import CHAT, VOCABULARY, own_texts, prompt_file, prompts, writer
from tests.harness import VERIFIED, config_of, experiment, needs, write
from tests.hub.tiny import saved
from tests.in_process import built

pytestmark = needs("transformers", "jiwer")
GENERATE = ["suite=generate", "suite.generate.new_tokens=12"]
VARIANTS = """
import torch, transformers

def plain():
    return transformers.AutoModelForCausalLM.from_pretrained("GPT2LMHeadModel")

def same():
    return transformers.AutoModelForCausalLM.from_pretrained("GPT2LMHeadModel", attn_implementation="eager")

def penalised():
    model = plain()
    model.generation_config.repetition_penalty = 3.0
    return model
"""


def written_by(benchmark):
    """Returns the words of each timed text, by its prompt."""
    texts = {}
    with torch.no_grad():
        for index in range(len(benchmark.calls)):
            benchmark.time_call(index)
            call = benchmark.call_of(benchmark.inputs)
            rows = new_tokens_of(benchmark.module, call, benchmark.output)
            for prompt, tokens in zip(call[1]["input_ids"].tolist(), rows, strict=True):
                texts[" ".join(VOCABULARY[token] for token in prompt if token)] = [VOCABULARY[t] for t in tokens]
    return texts


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_prompt_gets_the_text_of_the_models_own_config(name, batch_size):
    model = writer(name, generation={"num_beams": 2, "no_repeat_ngram_size": 2, "suppress_tokens": [0, 7]})
    benchmark = built("generate", *model, prompt_file(8), GENERATE[1], f"batch_size={batch_size}")
    assert written_by(benchmark) == dict(zip(prompts(8), own_texts(prompts(8), name, max_new_tokens=12), strict=True))
    assert benchmark.facts["decoding"] == "2 beams, up to 12 new tokens"


def test_the_rates_count_the_tokens_up_to_the_models_own_stop(sweep):
    model = writer(generation={"eos_token_id": list(range(2, 12))})
    ends = set(VOCABULARY[2:12])
    texts = own_texts(prompts(12), max_new_tokens=12)
    tokens = sum(word not in ends for text in texts for word in text)
    (row,) = sweep(*model, *GENERATE, prompt_file())
    assert row["status"] == "ok", row["error"]
    assert 0 < tokens < 12 * 10 and row["calls"] == 12
    assert row["tokens_per_s"] == pytest.approx(tokens / row["time_s"])
    assert 0 < row["first_token_s"] < row["time_s"]


def test_a_chat_model_gets_each_line_as_a_message():
    benchmark = built("generate", *writer(chat_template=CHAT), prompt_file(3), GENERATE[1])
    assert set(written_by(benchmark)) == {f"w60 {line} w61" for line in prompts(3)}


def test_a_prompt_leaves_room_for_the_new_tokens():
    write("long.txt", " ".join(prompts(40)))
    benchmark = built("generate", *writer(), "verify.input=long.txt", GENERATE[1])
    (prompt,) = written_by(benchmark)
    assert prompt.split() == " ".join(prompts(40)).split()[-(96 - 12) :]


def test_other_words_are_a_mismatch_even_with_the_same_logits(sweep):
    writer()
    write("net.py", VARIANTS)
    targets = ["model.target=net.py:plain,net.py:same,net.py:penalised", "variants=[model.target]"]
    _, same, other = sweep("model=custom", *targets, *GENERATE, prompt_file(), base=VERIFIED)
    assert (same["status"], same["text_agreement"], same["word_error"]) == ("ok", 1, 0), same["error"]
    assert other["status"] == "mismatch" and other["relative_error"] < 1e-5
    assert other["text_agreement"] < 1 and 0 < other["word_error"] < 1


def test_a_limit_allows_a_loss_and_references_give_the_true_error(sweep):
    model = writer()
    truths = [" ".join(word for word in text if word[0] == "w") for text in own_texts(prompts(24), max_new_tokens=12)]
    lines = [f"{prompt}\t{truth}\r\n" for prompt, truth in zip(prompts(24), truths, strict=True)]
    write("pairs.tsv", "\ufeff" + "".join(lines))
    settings = [*model, *GENERATE, "verify.input=pairs.tsv", "precision=bf16"]
    (strict,) = sweep(*settings, base=VERIFIED)
    (lenient,) = sweep(*settings, "verify.max_wer=0.9", base=VERIFIED)
    (tight,) = sweep(*settings, "verify.max_wer=0.001", base=VERIFIED)
    assert [row["status"] for row in (strict, lenient, tight)] == ["mismatch", "ok", "mismatch"], lenient["error"]
    assert lenient["true_word_error"] == lenient["true_word_error_change"] > 0
    assert lenient["true_word_error"] == pytest.approx(lenient["word_error"], abs=0.03)


def test_sampling_draws_the_same_tokens_on_both_sides(sweep):
    model = [*writer(generation={"do_sample": True}), *GENERATE, prompt_file()]
    _, row = sweep(*model, "suite.generate.cache=dynamic,none", "variants=[suite.generate.cache]", base=VERIFIED)
    assert (row["verification"], row["text_agreement"]) == ("passed", 1), row["error"]


class Picky(InTorch):
    def __init__(self, module, longest):
        super().__init__(module)
        self.longest = longest

    def generate(self, model, args, kwargs):
        if kwargs["input_ids"].shape[1] > self.longest:
            raise NotFast("The prompt is long")
        return super().generate(model, args, kwargs)


def test_a_refused_call_runs_in_the_models_own_code_and_is_counted():
    benchmark = built("generate", *writer(), prompt_file(), GENERATE[1])
    benchmark.program.engine = Picky(benchmark.module, longest=5)
    assert written_by(benchmark) == dict(zip(prompts(12), own_texts(prompts(12), max_new_tokens=12), strict=True))
    refused = [call for call in benchmark.figures()["generated"] if call["refusal"] == "The prompt is long"]
    assert len(refused) == sum(len(prompt.split()) > 5 for prompt in prompts(12)) > 0

    benchmark.program.engine.longest = 0
    benchmark.brief_step()
    with pytest.raises(Unsupported, match="The prompt is long"):
        benchmark.after_first_step()


@needs("soundfile")
def test_recordings_keep_their_length_and_find_their_transcripts():
    import soundfile

    model = saved("WhisperForConditionalGeneration")
    write("clips/a.txt", "\ufeffBeside it\r\n")
    write("clips/metadata.csv", 'file_name,Transcription\r\nmore/b.wav,"Listed, here"\r\n')
    write("clips/more/notes.md", "")
    for name, seconds in (("a", 2), ("more/b", 41), ("c", 7)):
        soundfile.write(f"clips/{name}.wav", numpy.random.default_rng(0).normal(0, 0.1, seconds * 8000), 8000)
    benchmark = built("generate", *model, "verify.input=clips")
    calls = benchmark.source.calls_of("verify.input").calls
    found = {call.audio_s: (call.tensors[0].shape[-1], call.references) for call in calls}
    assert found == {2: (3000, ("Beside it\n",)), 41: (4100, ("Listed, here",)), 7: (3000, (None,))}
    assert benchmark.work_sizes["audio_s"] == 50


def test_the_signature_covers_the_prompts_only_in_free_decoding():
    model = [*writer(), "suite=generate"]
    first = experiment(*model, prompt_file(3)).signature
    assert experiment(*model, prompt_file(4)).signature != first
    fixed = experiment(*model, prompt_file(3), "suite.generate.decoding=fixed")
    assert fixed.signature == experiment(*model).signature != first
    signed = {name: value for name, value in fixed.plain["suite"]["generate"].items() if value is not None}
    assert signed == {"new_tokens": 32, "cache": "dynamic"}  # as in the stores that have no key `decoding`


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["suite.generate.decoding=free"], "verify.input"),
        (["verify.max_wer=0.1"], "verify.input"),
        (["verify.input=prompts.txt", "verify.min_cosine=0.9"], "max_wer"),
    ],
)
def test_what_cannot_apply_is_refused(overrides, cause):
    prompt_file()
    with pytest.raises(UsageError, match=cause):
        config_of(*writer(), "suite=generate", *overrides)
