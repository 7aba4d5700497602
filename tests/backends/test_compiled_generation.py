"""`generate` with a static cache. Most tests trace the step and run its graph as it is, which spares Inductor."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from bench_runner.status import NotFast, Unsupported
from tests.backends.generators import SIZES, inputs_for, multilingual_whisper, prompts, random_model, recordings
from tests.generation.writers import prompt_file, writer
from tests.harness import VERIFIED, needs
from tests.in_process import built

pytestmark = needs("transformers")
GPT2, T5, WHISPER = "GPT2LMHeadModel", "T5ForConditionalGeneration", "WhisperForConditionalGeneration"


def model_of(name):
    return multilingual_whisper() if name == WHISPER else random_model(name)


def engine_for(model, rows=(1, 3), **options):
    from bench_runner.backends.compile.in_compile import StaticEngine

    engine = StaticEngine(model, **{"backend": "eager"} | options)
    for count in rows:
        engine.warm_up(model.main_input_name, [count, 8, 40] if model.config.model_type == "whisper" else [count, 8])
    return engine


def traced(name):
    """Each test traces anew, since a graph holds only while torch's switches stay as they were."""
    return engine_for(model_of(name))


@pytest.fixture
def untraced(monkeypatch):
    """Makes engines whose step runs as Python, on the same static cache."""
    monkeypatch.setattr(torch, "compile", lambda step, **options: step)
    return engine_for


def both(engine, **kwargs):
    """Returns the engine's output and the model's own, from one seed."""
    torch.manual_seed(0)
    ours = engine.generate(engine.module, (), kwargs)
    torch.manual_seed(0)
    return ours, engine.module.generate(**kwargs)


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


@pytest.mark.parametrize("name", [name for name in SIZES if name != "MptForCausalLM"])
def test_each_architecture_writes_its_own_tokens(untraced, name):
    """The cache grows in both calls, and Mistral's prompt is longer than its sliding window."""
    engine = untraced(model_of(name))
    assert torch.equal(*both(engine, **inputs_for(engine.module, 5, 25), **exactly(34)))
    assert torch.equal(*both(engine, **inputs_for(engine.module, 44, 30), num_beams=3, **exactly(8)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, T5, WHISPER])
def test_calls_of_any_size_run_in_the_two_graphs_of_the_warm_up(name):
    engine = traced(name)
    graphs = counters["stats"]["unique_graphs"]
    steps = engine.compiled_steps
    for lengths, options in [
        ((1,), exactly(36)),
        ((32, 2), {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, **exactly(5)}),
        ((7, 3, 9, 4), {"num_beams": 2, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "max_new_tokens": 12}),
    ]:
        assert torch.equal(*both(engine, **inputs_for(engine.module, *lengths), **options))
    with torch.inference_mode():
        assert torch.equal(*both(engine, **inputs_for(engine.module, 6), **exactly(4)))
    assert engine.compiled_steps - steps > 35 + 4 + 3
    assert (engine.eager_steps, counters["stats"]["unique_graphs"]) == (0, graphs)


@pytest.mark.slow
def test_whisper_takes_long_recordings_with_its_fallbacks():
    engine = traced(WHISPER)
    fallbacks = {"temperature": (0.0, 0.5), "logprob_threshold": -1.0, "no_speech_threshold": 0.9}
    for options in ({"num_beams": 2}, {"condition_on_prev_tokens": True, **fallbacks}):
        assert torch.equal(*both(engine, **recordings(110, 50), return_timestamps=True, **options))


@pytest.mark.slow
def test_threads_share_an_engine(request):
    engine = traced(GPT2)
    calls = [prompts(*[3 + seed % 6] * (1 + seed % 2), seed=seed) | exactly(20) for seed in range(48)]
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)  # so that threads often meet while each looks for its graph
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda call: engine.generate(engine.module, (), call), calls))
    assert [x.tolist() for x in outputs] == [engine.module.generate(**call).tolist() for call in calls]
    assert not engine.eager_steps


@pytest.mark.slow
def test_a_step_that_no_graph_takes_compiles_nothing():
    engine = engine_for(model_of(GPT2), rows=[1])
    graphs = counters["stats"]["unique_graphs"]
    with torch.autocast("cpu", torch.bfloat16):
        engine.generate(engine.module, (), prompts(4) | exactly(5))
    assert (engine.eager_steps, counters["stats"]["unique_graphs"]) == (4, graphs)
    assert engine.why_slow()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(engine.why_slow).result() is None


@pytest.mark.parametrize("name", ["MistralForCausalLM", T5])
def test_the_returned_cache_is_the_models_own(untraced, name):
    engine = untraced(model_of(name))
    inputs = inputs_for(engine.module, 30, 12)
    ours, own = both(engine, **inputs, **exactly(15), num_beams=2, return_dict_in_generate=True)
    for x, y in zip(ours.cache, own.cache, strict=True):
        torch.testing.assert_close(x[:2], y[:2], atol=1e-4, rtol=1e-4)


def test_a_processor_that_calls_the_model_keeps_its_own_cache(untraced):
    assert torch.equal(*both(untraced(model_of(GPT2)), **prompts(6), **exactly(10), guidance_scale=2.0))


def test_one_row_is_repeated_for_the_graph_of_batches(untraced):
    from bench_runner.portable.generation import Engine

    engine = untraced(model_of(T5), rows=[4])
    arguments = (engine.module, prompts(7), torch.arange(10, 16)[None])
    torch.testing.assert_close(engine.logits_along(*arguments), Engine().logits_along(*arguments), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"cache_implementation": "quantized"},
        {"output_attentions": True},
        {"prompt_lookup_num_tokens": 2},
        {"token_type_ids": torch.zeros(1, 4, dtype=torch.long)},
        {"num_beams": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_refusal_has_no_side_effect(untraced, options):
    engine = untraced(model_of(GPT2), rows=[1])
    state = torch.get_rng_state()
    with pytest.raises(NotFast):
        engine.generate(engine.module, (), prompts(4) | options | {"do_sample": True, "streamer": object()})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_cuda_graphs_get_the_same_addresses_in_each_call(monkeypatch):
    model = random_model(T5, num_layers=1)
    engine = engine_for(model, rows=[2], replays_graphs=True, backend="aot_eager")
    assert torch.equal(*both(engine, **inputs_for(model, 9, 4, 20), **exactly(258)))  # The cache grows in place.
    layouts = set()
    step = engine.step

    def noting_step(inputs):
        tensors = [x for x in torch.utils._pytree.tree_leaves(inputs) if x is not None]
        layouts.add(tuple((x.data_ptr(), x.shape) for x in tensors))
        return step(inputs)

    monkeypatch.setattr(engine, "step", noting_step)
    for lengths, beams in [((3, 11), 1), ((30, 7), 1), ((5,), 2)]:
        assert torch.equal(*both(engine, **inputs_for(model, *lengths), num_beams=beams, **exactly(6)))
    assert (len(layouts), engine.eager_steps) == (1, 0)
    with ThreadPoolExecutor(1) as pool, pytest.raises(NotFast):
        pool.submit(both, engine, **inputs_for(model, 3, 4)).result()


@needs("jiwer")
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimize=compile", "suite.generate.cache=none"],
        ["optimize=compile_regional"],
        ["optimize=compile", "+suite.generate.kwargs.prompt_lookup_num_tokens=2"],
    ],
)
def test_free_decoding_that_would_compile_in_timed_calls_is_unsupported(overrides):
    with pytest.raises(Unsupported):
        built("generate", *writer(), prompt_file(4), "suite.generate.new_tokens=4", *overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimize=compile"],
        ["optimize=compile", "suite.generate.cache=none"],
        ["optimize=compile_regional"],
        ["optimize=compile", "suite.generate.cache=static", "precision=bf16"],
        pytest.param(
            ["optimize=compile", "suite.generate.cache=static", "precision=int8_dynamic"], marks=needs("torchao")
        ),
    ],
    ids=" ".join,
)
def test_fixed_decoding_compiles_in_its_first_call_alone(monkeypatch, overrides):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, mode, **options: compile_with(code, backend="eager", **options))
    torch.compiler.reset()
    benchmark = built("generate", *writer(n_embd=64), "chunk_size=4", "suite.generate.new_tokens=3", *overrides)
    benchmark.step()
    benchmark.mode.confirm(benchmark.step)
    figures = benchmark.mode.figures()
    benchmark.step()
    assert figures == benchmark.mode.figures() and not figures["recompile_limit_hit"]


@needs("jiwer")
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 writes C++ for the step that does not compile")
def test_a_compiled_row_has_the_same_texts_from_one_graph(sweep, warm_compiler):
    settings = ["suite=generate", "suite.generate.new_tokens=40", "optimize=compile"]
    (row,) = sweep(*writer(n_layer=1), prompt_file(), *settings, base=VERIFIED)
    assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"]
    assert (row["compiled_graphs"], row["recompiles"], row["recompile_limit_hit"]) == (1, 0, False)
