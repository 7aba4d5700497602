"""A script's calls of `generate`, which are recorded as a whole, each with its own options."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.memory.fit import plan_script_fit
from bench_runner.models.sources.build import build_model
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording import planning, record, speech
from bench_runner.scripts.recording.inside import generate_calls
from bench_runner.store.store import Store
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.script.runs import RunLimits, measure_script
from bench_runner.tuning.script.search import plan_module_search
from tests.backends.generators import VOCABULARY, multilingual_whisper, random_model, recordings
from tests.exporting.written import written
from tests.harness import write

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("recording generate")
PIPELINE = "GPT2LMHeadModel"
WHISPER = "WhisperForConditionalGeneration"
RECORDINGS = [recordings(40, 25), recordings(90, seed=1)]  # The second has three windows.
COMMAND = ScriptCommand((sys.executable,), Path())
# Its lines hide their tokens behind a time, and its last call gives other tokens under run.py.
TIMED_LINES = """
import sys, time, torch, transformers

class Growing(transformers.GPT2LMHeadModel):
    pass

exported, other = Growing.from_pretrained("gpt2"), transformers.GPT2LMHeadModel.from_pretrained("gpt2")
print("Texts:")
for model, last in [(exported, 5), (other, 6), (exported, 7), (exported, 8 + hasattr(sys, "_export_run"))]:
    print(time.time(), model.generate(torch.tensor([[4, last]]), do_sample=True, max_new_tokens=6))
"""


def save_tokenizer(folder):
    import tokenizers

    numbers = {f"w{n}": n for n in range(VOCABULARY - 1)} | {"abcdef": VOCABULARY - 1}  # Stop strings need that word.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Records the script, and deletes it with its models."""
    project = tmp_path_factory.mktemp("project")
    shutil.copy(Path(__file__).with_name("generating_script.py"), project / "script.py")
    random_model(PIPELINE, num_hidden_layers=1).save_pretrained(project / "gpt2")
    save_tokenizer(project / "gpt2")
    multilingual_whisper().save_pretrained(project / "whisper")
    torch.save(RECORDINGS, project / "recordings.pt")
    store = Store(tmp_path_factory.mktemp("outputs"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record, "_LEAST_SHARE", 0)
        recorded = record.record_script(ScriptCommand((sys.executable, "script.py"), project), store, None, Listener())
    shutil.rmtree(project)
    return recorded


@pytest.fixture(scope="module")
def modules(recording):
    return {module.name: module for module in recording.modules}


@pytest.fixture
def replayed(modules):
    """Returns a recorded model, and each of its calls."""

    def replay(name):
        model = build_model(plan_sweep([*modules[name].overrides, "suite=generate"]).config.model)
        return model, [model.example.form.filled(tensors) for tensors in model.example.read()]

    return replay


@pytest.fixture
def only(recording, modules, monkeypatch):
    """Has a sweep find these modules in its script. Returns the options that it records with."""
    asked = {}

    def choose(*names):
        def record_script(*arguments, **options):
            asked.update(options)
            return replace(recording, modules=[modules[name] for name in names])

        monkeypatch.setattr(planning, "record_script", record_script)
        return asked

    return choose


def configs_of(*typed):
    plan = planning.ScriptPlanner(Composer(), typed, multirun=True).record_and_plan(COMMAND, None, Listener())
    return [experiment.config for experiment in plan.experiments]


def test_generate_is_recorded_as_a_whole_unless_it_cannot_be_repeated(recording):
    whole = {module.name: module.calls for module in recording.modules if module.generates}
    assert whole == {PIPELINE: 3, "Growing": 6, "Streaming": 6, WHISPER: 2}
    assert {module.within for module in recording.modules if not module.generates} == {"Counted.generate"}
    left_out = {sentence.split(".")[0]: sentence for sentence in recording.left_out}
    assert "stopping_criteria" in left_out["Counted"] and "streamer" in left_out["Streaming"]
    assert "other tokens" in left_out["Drifting"]


def test_each_call_keeps_its_own_options_and_the_model_its_edited_config(replayed):
    model, calls = replayed("Growing")
    own = random_model(PIPELINE, num_hidden_layers=1)
    assert [args[0].shape[1] for args, _ in calls] == [3, 4, 5, 2, 6, 3]
    for args, kwargs in calls:
        length = 2 * args[0].shape[1]
        expected = own.generate(*args, max_length=length, min_length=length, repetition_penalty=1.5)
        assert torch.equal(model.module.generate(*args, **kwargs), expected)


def test_each_call_keeps_its_own_stopping_criterion_and_feeds_a_streamer(replayed):
    model, calls = replayed("Streaming")
    assert all(kwargs["streamer"] for _, kwargs in calls)
    lengths = [model.module.generate(*args, **kwargs).shape[1] - args[0].shape[1] for args, kwargs in calls]
    assert lengths == [2] * 6


def test_a_pipelines_options_and_its_local_tokenizer_outlast_the_script(replayed):
    model, [(_, kwargs), *_] = replayed(PIPELINE)
    assert (kwargs["do_sample"], kwargs["max_new_tokens"], kwargs["stop_strings"]) == (True, 6, ["w40"])
    assert kwargs["tokenizer"].decode([5, 6]) == "w5 w6"
    assert transformers.AutoTokenizer.from_pretrained(model.module.name_or_path).decode([7]) == "w7"


def test_whispers_long_recording_stays_one_call(replayed):
    model, calls = replayed(WHISPER)
    assert model.example.facts.generation.audio_s == pytest.approx([0.65, 0.9])
    for (_, kwargs), inputs, language in zip(calls, RECORDINGS, ("en", "de"), strict=True):
        expected = multilingual_whisper().generate(**inputs, language=language, return_timestamps=True)
        assert torch.equal(model.module.generate(**kwargs)["sequences"], expected)


def test_without_a_mask_a_recording_counts_up_to_its_last_sound():
    sounds = [torch.randn(samples).numpy() for samples in (16000, 40000)]
    sounds[1][8000:24000] = 0
    features = transformers.WhisperFeatureExtractor()(sounds, sampling_rate=16000, return_tensors="pt").input_features
    assert speech.seconds_in(features, None) == pytest.approx(3.5, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"past_key_values": transformers.DynamicCache()},
        {"assistant_model": torch.nn.Linear(1, 1)},
        {"stopping_criteria": [transformers.MaxTimeCriteria(5)]},
        {"logits_processor": [(n for n in range(3))]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_no_replay_could_repeat_is_an_obstacle(options):
    module = torch.nn.Identity()
    assert generate_calls.call_obstacle(module, options)
    assert generate_calls.call_obstacle(module, dict.fromkeys(options)) is None


def test_a_sweep_picks_each_modules_suite_and_its_limit_on_quality(only):
    only(WHISPER, "Linear")
    speaking, layer = configs_of("verify.max_wer=0.02")
    assert (speaking.suite["generate"].decoding, speaking.batch_size, speaking.verify.max_wer) == ("free", 1, 0.02)
    assert (list(layer.suite), layer.verify.max_wer) == (["replay"], None)
    [short] = configs_of("suite.generate.new_tokens=3")
    assert (short.model.label, short.suite["generate"].new_tokens) == (WHISPER, 3)


def test_the_scripts_own_type_is_the_setting_and_the_baseline(only):
    only("Streaming")
    [config] = configs_of()
    assert config.precision.weights == "bf16" and config.setting == config.baseline.setting


def test_a_limit_that_no_module_can_be_held_to_is_refused(only):
    for name, limit in [("Linear", "verify.max_wer=0.02"), (WHISPER, "verify.min_agreement=0.99")]:
        only(name)
        with pytest.raises(UsageError):
            configs_of(limit)


def test_another_suite_records_the_modules_within_generate(only):
    asked = only("Linear")
    for typed, is_whole in [("optimize=jit", True), ("suite=replay", False), ("suite=inference", False)]:
        configs_of(typed)
        assert asked["records_generate"] is is_whole


def test_other_sizes_are_refused_with_the_way_out(only):
    only(WHISPER)
    with pytest.raises(BenchError, match="batch_size"):
        configs_of("batch_size=4")
    with pytest.raises(BenchError, match="model=hf"):
        plan_script_fit(Composer(), [], COMMAND, None, Listener())
    with pytest.raises(UsageError, match="model=hf"):
        configs_of("suite=generate", "suite.generate.decoding=fixed")


def test_tune_searches_generate_at_the_scripts_own_batches(modules):
    search = plan_module_search(Composer(), modules[WHISPER], [], TuneOptions(max_wer=0.02, min_agreement=0.9))
    assert (search.benchmark, search.is_replay, search.larger_batches) == ("generate", True, [])
    assert (search.config.verify.max_wer, search.config.verify.min_agreement) == (0.02, None)


def test_a_row_counts_each_calls_own_tokens(modules, sweep):
    [row] = sweep(*modules["Growing"].overrides, "suite=generate")
    assert (row["status"], row["calls"]) == ("ok", 6), row["error"]
    assert row["tokens_per_s"] * row["time_s"] == pytest.approx(3 + 4 + 5 + 2 + 6 + 3)


@pytest.mark.slow
def test_the_scripts_runs_count_each_call_of_generate_and_compare_its_tokens(modules, monkeypatch):
    monkeypatch.setattr("bench_runner.tuning.script.runs.MOST_PAIRS", 2)
    written("fast", *modules["Growing"].overrides, "suite=generate")
    random_model(PIPELINE, num_hidden_layers=1).save_pretrained("gpt2")
    write("write.py", TIMED_LINES)
    limits = RunLimits(seconds=60, startup_s=60, total_s=0)
    claim = measure_script(ScriptCommand.parse([sys.executable, "write.py"]), Path("fast/run.py"), limits, Listener())
    assert (claim.calls, claim.fast_calls, claim.original_calls) == (4, 3, 0)
    generated, printed = claim.outputs
    assert (generated.is_same, generated.detail[:6], printed.is_same) == (False, "1 of 4", True)
