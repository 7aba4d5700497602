"""Which settings a command searches. One value fixes its key, and a list names the settings."""

import pytest

from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.config.variants import step_settings
from bench_runner.core import extras
from bench_runner.core.errors import UsageError
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import FUSED, plan_search
from bench_runner.tuning.traits import candidates_of
from tests.harness import experiment, known, write

pytestmark = pytest.mark.quick

MODEL = ["device=cpu", *known("Scales")]
MODES = ["default", "channels_last", "openvino", "onnxruntime", "jit", "compile", "aot"]
IN_FP32 = [f"fp32 {mode}" for mode in MODES]


@pytest.fixture(autouse=True)
def missing(monkeypatch):
    """The libraries that count as not installed. All others count as installed."""
    names = set()
    monkeypatch.setattr(extras, "is_installed", lambda name: name not in names)
    return names


@pytest.fixture
def real_data():
    write("items.py", "import torch\ndef items():\n    return torch.utils.data.TensorDataset(torch.ones(8, 4))")
    return ["data=custom", "data.target=items.py:items"]


def planned(*overrides, config_dirs=(), **options):
    return plan_search(Composer(config_dirs), [*MODEL, *overrides], TuneOptions(**options))


def settings_of(plan):
    return [candidate.name for candidate in candidates_of(plan)]


def test_with_no_lists_it_tries_what_is_installed_and_names_the_rest(missing, real_data):
    missing.add("openvino")
    on_noise = planned()
    assert settings_of(on_noise) == [name for name in IN_FP32 if name != "fp32 openvino"]
    hints = " ".join(on_noise.hints)
    assert "pip install '.[openvino]'" in hints and "To try int8" in hints

    on_data = planned(*real_data)
    hints = " ".join(on_data.hints)
    assert {"int8 onnxruntime", "amp_bf16 default"} < set(settings_of(on_data))
    assert "int8" not in hints and "noise" not in hints

    in_training = [f"fp32 {mode}" for mode in ("default", "channels_last", "jit", "compile")]
    assert settings_of(planned("suite=train")) == in_training


@pytest.mark.parametrize(
    ("fixed", "settings"),
    [
        ("precision=fp32", IN_FP32),
        ("precision=int8", ["int8 default", "int8 openvino", "int8 onnxruntime"]),
        ("precision=fp32_strict", [f"fp32_strict {mode}" for mode in MODES]),
        ("precision.tf32=false", [f"fp32_strict {mode}" for mode in MODES]),
        ("optimize=default", ["fp32 default", "amp_bf16 default"]),
        ("optimize=openvino", ["fp32 openvino", "amp_bf16 openvino", "int8 openvino", "int8_dynamic openvino"]),
        ("optimize=compile_regional", ["fp32 compile_regional", "amp_bf16 compile_regional"]),
        ("precision=int8 optimize=openvino", ["int8 openvino"]),
        ("precision=fp32 optimize=default", ["fp32 default"]),
    ],
)
def test_one_value_fixes_its_key_and_the_users_own_setting_is_what_a_sweep_would_run(real_data, fixed, settings):
    plan = planned(*real_data, *fixed.split())
    assert settings_of(plan) == settings
    assert plan.has_users_setting and plan.config.setting == experiment(*MODEL, *fixed.split()).config.setting
    users_own, *others = candidates_of(plan)
    assert not users_own.traits.is_optional and all(other.traits.is_optional for other in others)


def test_cudnn_benchmark_is_on_in_every_setting_of_the_usual_search():
    usual = settings_of(planned("device=cuda"))
    plan = planned("device=cuda", "cudnn_benchmark=true")
    assert len(usual) > 10 and settings_of(plan) == [f"{name} cudnn_benchmark=true" for name in usual]


@pytest.mark.parametrize(
    ("lists", "settings"),
    [
        ("precision=amp_bf16,fp32", ["amp_bf16 default", "fp32 default"]),
        ("precision=fp32 optimize=default,jit", ["fp32 default", "fp32 jit"]),
        ("cudnn_benchmark=false,true", ["fp32 default", "fp32 default cudnn_benchmark=true"]),
    ],
)
def test_a_list_names_all_of_the_settings(lists, settings):
    plan = planned(*lists.split())
    assert settings_of(plan) == settings
    assert not any(candidate.traits.is_optional for candidate in candidates_of(plan))


@pytest.mark.parametrize(
    ("precision", "settings"),
    [("fp32", IN_FP32), (["fp32"], IN_FP32), (["fp32", "fp16"], ["fp32 default", "fp16 default"])],
    ids=str,
)
def test_the_keywords_of_the_python_function_mean_the_same(precision, settings):
    assert settings_of(planned(*as_overrides({"precision": precision}))) == settings


@pytest.mark.parametrize(
    ("file", "text", "settings"),
    [
        ("sweep/mine", "grid: {precision: fp32}", IN_FP32),
        ("sweep/mine", "grid: {optimize: [default, jit]}", ["fp32 default", "fp32 jit"]),
        (
            "experiment/mine",
            "# @package _global_\ndefaults:\n  - override /optimize: onnxruntime",
            ["fp32 onnxruntime", "int8 onnxruntime", "int8_dynamic onnxruntime"],
        ),
    ],
    ids=["a preset with one value", "a preset with a list", "a config file"],
)
def test_files_fix_and_list_as_the_command_line_does(tmp_path, real_data, file, text, settings):
    write(f"conf/{file}.yaml", text)
    plan = planned(*real_data, "+" + file.replace("/", "="), config_dirs=[tmp_path / "conf"])
    assert settings_of(plan) == settings


def test_fixed_bf16_is_tried_without_real_input_and_gets_no_hint_for_others():
    plan = planned("precision=amp_bf16")
    assert settings_of(plan) == [
        f"amp_bf16 {mode}" for mode in ("default", "channels_last", "openvino", "compile", "aot")
    ]
    assert not plan.hints and not planned("precision=fp32").hints


def test_fixed_int8_is_tried_in_no_other_mode_without_real_input():
    plan = planned("precision=int8")
    assert settings_of(plan) == ["int8 default"] and "verify.input" in plan.hints[0]


def test_a_fixed_precision_that_eager_pytorch_lacks_the_library_for_is_left_to_the_runtimes(missing, real_data):
    missing.add("torchao")
    plan = planned(*real_data, "precision=int8")
    assert settings_of(plan) == ["int8 openvino", "int8 onnxruntime"] and not plan.has_users_setting


def test_a_fixed_mode_that_is_not_installed_stays_for_the_check_to_refuse(missing):
    missing.add("openvino")
    assert settings_of(planned("optimize=openvino")) == ["fp32 openvino"]


def test_a_fixed_key_leaves_the_other_to_be_searched_over_chunks():
    plan = planned(*known("Scales", "[batch,chunk]"), "precision=fp32", over="chunk_size", step=16)
    assert settings_of(plan) == IN_FP32 and plan.sizes.label(plan.least) == "chunk_size=16"


def test_chunks_are_not_searched_for_a_model_that_takes_none():
    with pytest.raises(UsageError, match="no axis named chunk"):
        planned(over="chunk_size")


@pytest.mark.parametrize(
    ("override", "name", "value"),
    [("accumulate=2", "accumulate", 2), ("accumulate=1", "accumulate", None), ("fused=false", "fused", None)],
)
def test_one_value_fixes_a_step_setting(override, name, value):
    plan = planned("suite=train", "batch_size=8", f"suite.train.{override}")
    assert len(plan.experiments) > 1
    assert {step_settings(setting.plain).get(f"suite.train.{name}") for setting in plan.experiments} == {value}
    assert plan.plans_memory and plan.fixed_step_settings == [name]
    assert (FUSED in plan.tweaks) == (name != "fused")


def test_a_list_of_step_settings_takes_the_place_of_memory_plans():
    assert not planned("suite=train", "batch_size=8", "suite.train.accumulate=1,2").plans_memory


def test_a_training_batch_is_held_when_the_answer_is_for_use():
    plan = planned("suite=train", "batch_size=8", budget_s=9)
    assert (plan.least, plan.most) == (8, 8)
