"""`generate` in PyTorch's own modes, with a static cache and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from tests.backends.generators import inputs_for, multilingual_whisper, random_model
from tests.generation.writers import prompt_file, writer
from tests.gpu.overrides import ALONE
from tests.harness import ROOT, needs
from tests.hub.tiny import saved

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device"),
    needs("transformers"),
]
FIXED = ["suite=generate", "suite.generate.new_tokens=5", "optimize=compile_reduce_overhead", *ALONE]


def test_fixed_decoding_replays_graphs_with_a_static_cache_alone(run):
    static, dynamic = run(*saved("GPT2LMHeadModel"), *FIXED, "suite.generate.cache=static,dynamic")
    assert (static["status"], static["verification"]) == ("ok", "passed"), static["error"]
    assert static["cuda_graph_skips"] == 0
    assert dynamic["status"] == "unsupported"


@needs("jiwer")
@pytest.mark.parametrize("mode", ["compile", "compile_reduce_overhead"])
def test_free_decoding_has_the_same_texts_and_compiles_once(run, mode):
    (row,) = run(*writer(), prompt_file(), "suite=generate", "suite.generate.new_tokens=40", f"optimize={mode}", *ALONE)
    assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"]
    assert (row["compiled_graphs"], row["recompiles"], row["recompile_limit_hit"]) == (1, 0, False)
    assert not row["cuda_graph_skips"]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration", "WhisperForConditionalGeneration"])
def test_replayed_steps_write_the_models_own_tokens(name):
    subprocess.run([sys.executable, "-m", "tests.gpu.test_generation", name], cwd=ROOT, check=True)


def replay_and_compare(name):
    """Runs in a process of its own, since one that has used CUDA cannot fork workers."""
    from bench_runner.backends.compile.in_compile import StaticEngine

    torch.backends.cudnn.allow_tf32 = False
    is_whisper = name.startswith("Whisper")
    model = (multilingual_whisper() if is_whisper else random_model(name)).cuda()
    engine = StaticEngine(model, replays_graphs=True, mode="reduce-overhead")
    engine.warm_up(model.main_input_name, [2, 8, 40] if is_whisper else [2, 8])
    for lengths, beams in [((5, 9), 1), ((20, 3, 7), 2), ((11,), 2), ((30, 4), 1)]:
        inputs = {key: x.cuda() for key, x in inputs_for(model, *lengths).items()}
        call = inputs | {"num_beams": beams, "min_new_tokens": 12, "max_new_tokens": 12}
        assert torch.equal(engine.generate(model, (), call), model.generate(**call))
    with torch.profiler.profile() as profiler:
        engine.generate(model, (), call)
    assert sum("cudaGraphLaunch" in event.name for event in profiler.events()) >= 11
    assert (engine.eager_steps, counters["stats"]["unique_graphs"]) == (0, 1)


if __name__ == "__main__":
    replay_and_compare(sys.argv[1])
