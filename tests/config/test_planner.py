from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf
from pydantic import model_validator

from bench_runner.benchmarks.spec import InferenceSpec
from bench_runner.config.compose.composer import Composer, shipped_conf
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.planning.planner import Planner, plan_sweep
from bench_runner.config.planning.sizes import UNUSED_CHUNK
from bench_runner.config.registry import BENCHMARKS
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from tests.harness import experiment, known, write

pytestmark = pytest.mark.quick


def values(keys, *overrides):
    plan = plan_sweep(overrides, config_dirs=["mine"] if Path("mine").exists() else [])
    return [tuple(tree.get(e.plain, key) for key in keys.split()) for e in plan.experiments]


def test_grid_is_the_product_in_typed_order():
    assert values("batch_size seed", "batch_size=8,1", "seed=range(2)") == [(8, 0), (8, 1), (1, 0), (1, 1)]


def test_glob_choice_and_nested_keys():
    assert values("model.depth", "model=glob(resnet*)") == [(18,), (50,)]
    assert values("suite.train.lr", "suite.train.lr=choice(1e-2,1)") == [(0.01,), (1.0,)]


def test_equal_points_run_once_but_other_timing_is_another_point():
    assert len(values("seed", "chunk_size=224,224x224,null")) == 1
    first, second = plan_sweep(["timing.iterations=1,2"]).experiments
    assert first.signature == second.signature


def test_a_benchmarks_validator_sees_only_what_was_written(monkeypatch):
    class Lenient(InferenceSpec):
        @model_validator(mode="before")
        @classmethod
        def _renamed(cls, written):
            return {key: value for key, value in written.items() if key != "old"}

    monkeypatch.setitem(BENCHMARKS._loaded, "inference", Lenient)
    assert len(plan_sweep(["suite=inference", "batch_size=1,2"]).experiments) == 2


def test_interpolation_follows_the_swept_value():
    assert values("suite.train.batch_size", "batch_size=2,3", "suite.train.batch_size=${batch_size}") == [(2,), (3,)]


def test_an_option_applies_to_the_points_that_run_its_benchmark():
    assert values("suite.train.lr", "suite=inference,train", "suite.train.lr=0.5") == [(None,), (0.5,)]


@pytest.mark.parametrize(
    "choices",
    [(), ("model=waveunet", "precision=amp_fp16"), ("model=wide", "suite=[inference,train]"), ("+study=a",)],
)
def test_composition_equals_hydras_own(choices):
    write("mine/model/wide.yaml", "defaults: [waveunet, _self_]\nwidth: 99\n")
    write("mine/study/a.yaml", "# @package _global_\ndefaults:\n  - override /model: wide\ntiming: {warmup: 4}\n")
    with hydra.initialize_config_dir(str(shipped_conf()), version_base="1.3"):
        theirs = hydra.compose("config", [*choices, f"hydra.searchpath=['file://{Path.cwd()}/mine']"])
    assert Composer([Path("mine")]).compose(choices).config == OmegaConf.to_container(theirs)


def test_labels_are_the_shipped_names_and_follow_the_settings():
    composer = Composer()
    for group, label in (("precision", precision_label), ("optimize", optimize_label)):
        for name in composer.options(group):
            assert label(experiment(f"{group}={name}").plain) == name
    assert precision_label(experiment("precision=fp32", "precision.autocast=bf16").plain) == "amp_bf16"
    assert optimize_label(experiment("optimize=jit", "optimize.channels_last=true").plain) == "jit+channels_last"


@pytest.mark.parametrize("name", Composer().options("sweep"))
def test_shipped_presets_plan(name):
    assert len(plan_sweep([f"sweep={name}"], multirun=False).experiments) > 1


PRESET = """
grid:
  batch_size: [1, 2]
  timing: {warmup: 3}
combinations:
  - {model: resnet18, chunk_size: "32,64"}
  - {model: waveunet, chunk_size: 1s, batch_size: 5}
exclude:
  - {batch_size: 2, chunk_size: 64, optimize: [default, jit]}
"""


def test_preset_crosses_its_grid_with_its_combinations_less_the_excluded():
    write("mine/sweep/own.yaml", PRESET)
    keys = "model.label batch_size chunk_size"
    resnets = [("resnet18", 1, 32), ("resnet18", 1, 64), ("resnet18", 2, 32)]
    assert values(keys, "sweep=own") == [*resnets, ("waveunet", 5, "1s")]
    assert values(keys, "+sweep=own", "model=waveunet", "batch_size=7") == [("waveunet", 7, "1s")]
    assert values("timing.warmup", "sweep=own")[0] == (3,)


def test_a_planner_tells_the_keys_of_its_preset():
    write("mine/sweep/own.yaml", PRESET)
    planner = Planner(Composer([Path("mine")]), ["sweep=own", "seed=1"], multirun=False)
    assert planner.preset_keys == {"batch_size", "timing.warmup", "model", "chunk_size"}


def test_an_excluded_point_need_not_be_valid():
    exclude = "[{model: resnet18, chunk_size: 1.0s}, {model: waveunet, chunk_size: 64}]"
    write("mine/sweep/own.yaml", f"grid: {{model: [resnet18, waveunet], chunk_size: [64, 1s]}}\nexclude: {exclude}")
    assert values("model.label chunk_size", "sweep=own") == [("resnet18", 64), ("waveunet", "1s")]


def test_a_users_model_names_its_code_relative_to_the_config_dir():
    write("mine/net.py", "")
    write("mine/model/net.yaml", "defaults: [custom, _self_]\ntarget: net.py:build\ninput: [batch, 4]\n")
    assert values("model.label model.target", "model=net") == [("net", f"{Path.cwd()}/mine/net.py:build")]


def test_a_users_file_with_a_shipped_name_is_used():
    write("mine/model/resnet18.yaml", "source: resnet\ndepth: 18\nnum_classes: 7\n")
    assert values("model.num_classes") == [(7,)]


def test_a_users_main_config():
    write("mine/lab.yaml", "defaults: [config, _self_]\nseed: 5\nhydra: {sweeper: {params: {batch_size: '1,2'}}}")
    plan = plan_sweep([], config_dirs=["mine"], config_name="lab")
    assert [(e.plain["seed"], e.plain["batch_size"]) for e in plan.experiments] == [(5, 1), (5, 2)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_keeps_its_package_line(encoding):
    write("mine/suite/own.yaml", "").write_bytes(
        "# @package _global_\r\n# café\r\nseed: 9\r\nsuite: {train: {}}\r\n".encode(encoding)
    )
    assert values("seed", "suite=own") == [(9,)]


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
INTERPOLATION_BOMB = "defaults: [htdemucs]\nkwargs:\n  a0: x\n" + "".join(
    f"  a{n}: ${{.a{n - 1}}}${{model.kwargs.a{n - 1}}}\n" for n in range(1, 60)
)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.yaml", "seed: 1", "--config-name"),
        ("model/resnet18.yml", "depth: 50", "Rename"),
        ("model/own.yml", "depth: 50", "Rename"),
        ("model/own.yaml", "defaults: [own]", "includes itself"),
        ("model/own.yaml", ALIAS_BOMB, "limit of 20,000 values"),
        ("model/own.yaml", "a: &a [*a]", "limit of 20,000 values"),
        ("model/own.yaml", INTERPOLATION_BOMB, "limit of 1,000 interpolations"),
        ("model/own.yaml", "a: " + "[" * 500 + "]" * 500, "limit of 32 levels"),
        ("model/own.yaml", "#" * 2**21, "limit of 1,048,576 bytes"),
        ("model/own.yaml", "a:\n\tb: 1", "line 2.*not tabs"),
        ("model/own.yaml", "a: 1\na: 2", "duplicate key a"),
        ("model/own.yaml", "just text", "key: value"),
        ("model/own.yaml", "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("model/own.yaml", "depth: 18", "model.source is missing"),
        ("model/own.yaml", "defaults: [resnet18]\nlabel: 955717e8", "in quotes"),
        ("sweep/own.yaml", "grid:\n  ? " + "a." * 2000 + "a\n  : 1", "limit of 32 levels"),
        ("sweep/own.yaml", "", "own is empty"),
        ("sweep/own.yaml", "gird: {seed: [1]}", "Did you mean grid"),
        ("sweep/own.yaml", "grid: {seed: []}", "no values"),
        ("sweep/own.yaml", "exclude: [{precison: bf16}]", "Did you mean precision"),
        ("sweep/own.yaml", "exclude: [{precision: bf61}]", "Did you mean bf16"),
        ("sweep/own.yaml", "exclude: [{seed: 0}]", "leaves no experiment"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_the_reason(file, text, message):
    write(f"mine/{file}", text)
    with pytest.raises(UsageError, match=message):
        values("seed", *([f"{Path(file).parent}={Path(file).stem}"] if "/" in file else []))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed=range(100001)", "limit is 100,000"),
        ("seed=range(1000000000000)", "limit is 100,000"),
        ("+model.kwargs.a=[" + "1," * 40_000 + "1]", "limit of 65,536 characters"),
        ("+model.kwargs" + ".a" * 2000 + "=1", "limit of 32 levels"),
        ("+model.kwargs.a=" + "[" * 2000 + "]" * 2000, "limit of 32 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_an_override_past_a_limit_is_refused(line, message):
    with pytest.raises(UsageError, match=message) as refusal:
        plan_sweep(["model=htdemucs", line])
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("text", ["955717e8", "12345678", "007", "a=b (1) é", "true"])
def test_text_stays_text(text):
    assert experiment(f"name={text}").plain["name"] == text


def test_a_chunk_size_that_changes_nothing_is_warned_of():
    assert plan_sweep([*known("Scales"), "chunk_size=8"]).warnings == (UNUSED_CHUNK,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding):
    write("mine/model/own.yaml", "").write_bytes("defaults: [segnet, _self_]\rlabel: “café”\r\x1a".encode(encoding))
    assert values("model.label", "model=own") == [("“café”",)]


def test_a_file_that_is_no_text_is_named():
    write("mine/model/own.yaml", "").write_bytes(bytes(range(256)))
    with pytest.raises(UsageError, match=r"own\.yaml is not valid YAML"):
        values("model.label", "model=own")


def test_an_experiment_file_sweeps_as_in_hydra():
    write(
        "conf/experiment/x.yaml", "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {batch_size: '2,3'}}}"
    )
    plan = plan_sweep(["+experiment=x", "seed=1,2"], config_dirs=[Path("conf").absolute()])
    points = [(planned.config.batch_size, planned.config.seed) for planned in plan.experiments]
    assert sorted(points) == [(2, 1), (2, 2), (3, 1), (3, 2)]


@pytest.mark.parametrize("section", ["job: {chdir: true}", "callbacks: {own: {_target_: a.b}}"])
def test_no_key_of_hydra_in_an_experiment_file_is_ignored(section):
    write("conf/experiment/x.yaml", f"# @package _global_\nhydra: {{{section}}}")
    write("conf/experiment/y.yaml", "# @package _global_\nseed: 1")
    for choice in ("x", "y,x"):
        with pytest.raises(UsageError, match=f"hydra.{section.partition(':')[0]}.* has no effect"):
            plan_sweep([f"+experiment={choice}"], config_dirs=[Path("conf").absolute()])
