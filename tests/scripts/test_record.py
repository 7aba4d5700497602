"""What is recorded of a script's modules, and what a recording's signature depends on."""

import shutil
import sys
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.sources.build import build_model
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording import overrides, planning
from bench_runner.scripts.recording.candidate import ScriptSetting
from bench_runner.scripts.recording.record import record_script
from bench_runner.store.store import Store
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.script.search import plan_module_search

pytestmark = pytest.mark.xdist_group("recording")
MEASURABLE = {
    "Costly", "Unseeded", "Loaded", "Cluttered", "Packaged", "Recurrent", "Mixing", "Hooked", "Convolution",
    "Harmless", "Trained", "InFeatures", "InWriter",
}  # fmt: skip
X = torch.arange(12.0).view(3, 4) - 5


def recorded(folder, weight="0", shift="0", gain="3"):
    """Records a copy of the menagerie, and deletes the copy."""
    project = shutil.copytree(Path(__file__).with_name("menagerie"), folder / f"project-{gain}")
    tables = project / "parts" / "tables.py"
    tables.write_text(tables.read_text().replace("GAIN = 3", f"GAIN = {gain}"))
    command = ScriptCommand((sys.executable, "script.py", weight, shift), project)
    recording = record_script(command, Store(folder / "outputs"), None, Listener())
    shutil.rmtree(project)
    return recording


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("recording"))


@pytest.fixture(scope="module")
def modules(recording):
    return {module.name: module for module in recording.modules}


@pytest.fixture
def model_of(modules, monkeypatch):
    for name in ("parts", "parts.late"):  # which loading adds
        monkeypatch.setitem(sys.modules, name, None)
    return lambda name: build_model(plan_sweep([*modules[name].overrides, "suite=replay"]).config.model)


@pytest.fixture
def plan(recording, monkeypatch):
    """Plans a sweep on the script, and returns each module's first config."""
    monkeypatch.setattr(planning, "record_script", lambda *arguments, **options: recording)

    def configs(*typed, only=None):
        if only:
            chosen = [module for module in recording.modules if module.name == only]
            monkeypatch.setattr(
                planning, "record_script", lambda *arguments, **options: replace(recording, modules=chosen)
            )
        planner = planning.ScriptPlanner(Composer(), typed, multirun=True)
        planned = planner.record_and_plan(ScriptCommand((sys.executable,), Path.cwd()), None, Listener())
        return {experiment.config.model.label: experiment.config for experiment in planned.experiments}

    return configs


def test_the_modules_that_can_be_replayed_are_recorded_the_costliest_first(recording, modules):
    assert set(modules) == MEASURABLE and recording.has_finished
    costliest = recording.modules[0]
    assert (costliest.name, costliest.calls, costliest.time_s) == ("Costly", 2, pytest.approx(0.04))
    assert Path(costliest.place.file).name == "script.py"
    left_out = {sentence.split()[0]: sentence for sentence in recording.left_out}
    assert set(left_out) == {"Dropping", "Patched", "Huge", "Features", "Writer", "Loaded"}
    assert "2 of its 3 calls" in left_out["Loaded"]  # The first came before its weights.
    assert ".eval()" in left_out["Dropping"] and "256 MiB" in left_out["Huge"]


def test_the_only_call_of_a_module_that_changes_its_arguments_is_recorded_within_it(modules):
    assert (modules["InFeatures"].calls, modules["InFeatures"].within) == (1, "Features.forward")
    assert (modules["InWriter"].calls, modules["Costly"].within) == (2, None)


def test_training_and_unseeded_weights_are_told_from_loaded_and_seeded_ones(modules, model_of):
    assert [name for name, module in modules.items() if module.is_trained] == ["Trained"]
    assert [name for name, module in modules.items() if module.has_unseeded_weights] == ["Unseeded"]
    assert [model_of(name).facts["weights"] for name in ("Unseeded", "Loaded")] == ["random", "checkpoint"]


def test_a_module_computes_as_in_its_script_once_that_is_gone(model_of):
    assert torch.allclose(model_of("Loaded").module(X), X @ torch.arange(16.0).sin().view(4, 4).T)
    packaged = model_of("Packaged").module
    assert torch.allclose(packaged(X).values, 8 * packaged.layers.layer(X) + torch.tensor([0, 3, 6, 9]))
    hooked = model_of("Hooked").module
    assert torch.allclose(hooked(X), 2 * hooked.layers(X))
    cluttered = model_of("Cluttered").module
    assert cluttered(X).shape == (3, 2) and cluttered.layers.tied.bias is cluttered.layers.layer.bias


def test_inputs_are_copied_before_the_call_changes_them(model_of):
    [[first], [second]] = model_of("Costly").example.read()
    assert torch.equal(first, X) and torch.equal(second, X + 1) and not first.is_inference()


def test_another_batch_size_changes_the_axis_of_the_items(model_of, plan):
    (sequence, state), _ = model_of("Recurrent").example.make(InputRequest(7, (), "inference", 0))
    assert (sequence.shape, state.shape) == ((6, 7, 4), (1, 7, 6))
    assert plan(only="Recurrent")["Recurrent"].batch_size == 3
    resized = plan("batch_size=7", only="Recurrent")["Recurrent"]
    assert (list(resized.suite), resized.batch_size) == (["inference"], 7)
    with pytest.raises(UsageError, match="Mixing"):
        plan("batch_size=7", only="Mixing")


def test_the_defaults_and_the_baseline_are_the_scripts_own(plan, model_of):
    configs = plan()
    assert {name for name, config in configs.items() if "replay" not in config.suite} == {"Trained"}
    training = configs["Trained"].suite["train"]
    assert (training.optimizer, training.momentum) == ("sgd", 0.5)
    own = configs["Convolution"]
    assert (own.device, own.threads, own.model.autocast) == ("cpu", 1, "bf16")
    assert own.setting == own.baseline.setting and own.setting.label(with_keys=False) == "amp_bf16 channels_last"
    typed = plan("precision=fp32", "optimize=default", only="Convolution")["Convolution"]
    assert typed.setting.is_out_of_the_box and typed.baseline.setting == own.setting
    assert model_of("Convolution").module.layers.weight.is_contiguous()


@pytest.mark.parametrize("typed", [[], ["precision=fp32"], ["optimize=default,jit"]])
def test_tune_starts_from_the_scripts_setting_and_still_tries_others(modules, typed):
    search = plan_module_search(Composer(), modules["Convolution"], typed, TuneOptions())
    first, *others = (experiment.config.setting.label(with_keys=False) for experiment in search.experiments)
    assert first == "amp_bf16 channels_last" and search.has_users_setting
    assert first not in others and "fp32 jit" in others


def test_a_compiled_setting_with_channels_last_is_its_own_baseline(modules):
    setting = ScriptSetting(device="cpu", autocast="bf16", channels_last=True, compiled="compile_max_autotune")
    lines = [*overrides.place_overrides(setting), *overrides.setting_overrides(setting)]
    config = plan_sweep([*modules["Convolution"].overrides[:3], *lines]).config
    assert config.setting == config.baseline.setting
    assert config.setting.label(with_keys=False) == "amp_bf16 compile_max_autotune+channels_last"


@pytest.mark.parametrize(
    "typed",
    ["model=resnet18", "optimise=jit", "optimize=jitt", "chunk_size=8", "suite=track", "suite=replay batch_size=9"],
)
def test_wrong_overrides_are_refused_before_the_script_runs(typed, monkeypatch):
    monkeypatch.setattr(planning, "record_script", lambda *arguments, **options: pytest.fail("The script ran."))
    with pytest.raises(UsageError):
        planner = planning.ScriptPlanner(Composer(), typed.split(), multirun=True)
        planner.record_and_plan(ScriptCommand((sys.executable,), Path.cwd()), None, Listener())


def test_only_other_weights_code_or_inputs_give_another_signature(modules, tmp_path):
    def signatures(modules):
        """Returns them in the order of the modules' names."""
        files = [module.overrides[1].partition("=")[2] for module in sorted(modules, key=attrgetter("name"))]
        plan = plan_sweep(["model=script", f"model.recording=choice({','.join(files)})", "suite=replay"])
        return [experiment.signature for experiment in plan.experiments]

    again = recorded(tmp_path, weight="1", shift="1", gain="4").modules
    pairs = zip(sorted(modules), signatures(modules.values()), signatures(again), strict=True)
    assert {name for name, first, second in pairs if first != second} == {"Loaded", "Hooked", "Packaged"}


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["", "redirect"])
def test_a_module_that_writes_through_a_native_library_never_does_so_outside_the_sandbox(monkeypatch, store, sandbox):
    monkeypatch.setenv("BENCH_RUNNER_SANDBOX", sandbox)
    script = """
import safetensors.torch, torch

class Dumping(torch.nn.Linear):
    def forward(self, x):
        safetensors.torch.save_file({"x": x}, "dump.safetensors")
        return super().forward(x)

class Quiet(torch.nn.Linear):
    pass

dumping, quiet = Dumping(4, 4).eval(), Quiet(4, 4).eval()
for _ in range(50):
    dumping(torch.ones(1, 4))
    quiet(torch.ones(20000, 4))
"""
    Path("script.py").write_text(script)
    Path("dump.safetensors").write_text("mine")
    recording = record_script(ScriptCommand.parse([sys.executable, "script.py"]), store, None, Listener())
    assert [module.name for module in recording.modules] == ["Quiet"]
    assert "dump.safetensors" in " ".join(recording.left_out)
    assert Path("dump.safetensors").read_text() == "mine"
