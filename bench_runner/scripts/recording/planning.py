"""Plans a sweep or a `fit` over the modules of a script."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from bench_runner.config.compose.composer import Composer
from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.config.recording_file import SUFFIX, RecordingFacts, write_recording
from bench_runner.core import tree, units
from bench_runner.core.errors import UsageError
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.overrides import model_overrides
from bench_runner.scripts.recording.record import DEFAULT_SECONDS, record_script
from bench_runner.scripts.recording.recording import RecordedModule, Recording
from bench_runner.scripts.running import announce
from bench_runner.store.store import Store

_NAME_THE_MODEL = ("model", "model.source", "model.recording", "model.target", "model.name")
_TWO_MODELS = "The script after -- is the model. Drop {}, or the script."


def check_overrides(overrides: Sequence[str], plan: Callable[[list[str]], object]) -> None:
    """Raises UsageError, before the script runs, for overrides that no recording could take.

    `plan` plans a command's overrides. It gets them after those of an empty recording.
    """
    for line in overrides:
        if _key_of(line) in _NAME_THE_MODEL:
            raise UsageError(_TWO_MODELS.format(line))
    with tempfile.TemporaryDirectory(prefix="bench-runner-") as folder:
        path = Path(folder, f"empty{SUFFIX}")
        write_recording(path, RecordingFacts(digest="", module_file=path.name, batch_size=1, batch_axes=[0]), None)
        plan([*model_overrides(str(path), "script"), *overrides])


def _key_of(line: str) -> str:
    return line.partition("=")[0].lstrip("+~")


class ScriptPlanner:
    """Applies one command's overrides to each module of a script."""

    def __init__(
        self,
        composer: Composer,
        overrides: Sequence[str],
        multirun: bool,
        inference_suite: str = "replay",
        check: Callable[[Plan], Plan] = lambda plan: plan,
    ) -> None:
        """`inference_suite` is the default for a module that is not trained. `check` refuses what cannot run."""
        self._composer = composer
        self._overrides = list(overrides)
        self._multirun = multirun
        self._check = check
        preset_keys = Planner(composer, overrides, multirun).preset_keys
        self._named_keys = {*map(_key_of, overrides), *preset_keys}
        if "model" in preset_keys:
            raise UsageError(_TWO_MODELS.format("the preset, which names models"))
        self._inference_suite = inference_suite
        if "batch_size" in self._named_keys or "suite.inference" in _sections_of(self._named_keys):
            self._inference_suite = "inference"

    def record_and_plan(self, command: ScriptCommand, seconds: float | None, listener: Listener) -> Plan:
        """Runs the script once, and returns the experiments of its modules, the costliest first."""
        plans: list[Plan] = []
        check_overrides(self._overrides, lambda lines: plans.append(self._plan_in_any_suite(lines)))
        how_often = f"once, for at most {seconds or DEFAULT_SECONDS:g} s, to record its modules"
        if plans[0].config.dry_run:
            how_often += ", whose weights and calls the signatures stand for"
        announce(command, how_often, listener)
        recording = record_script(command, Store(plans[0].config.output_dir), seconds, listener)
        for sentence in describe(recording):
            listener.note(sentence)
        plans = [self._plan_module(module) for module in recording.modules]
        return Plan(
            experiments=[experiment for plan in plans for experiment in plan.experiments],
            warnings=tuple(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
        )

    def _plan_in_any_suite(self, lines: list[str]) -> Plan:
        """Whether the script trains is not known yet."""
        try:
            return self._plan([f"suite={self._inference_suite}"], lines)
        except UsageError:
            if "suite.train" not in _sections_of(self._named_keys) and "world_size" not in self._named_keys:
                raise
        return self._plan(["suite=train"], lines)

    def _plan_module(self, module: RecordedModule) -> Plan:
        suite = module.training or [f"suite={self._inference_suite}"]
        typed_suites = [line.partition("=")[2] for line in self._overrides if _key_of(line) == "suite"]
        if typed_suites and typed_suites[-1] == "train":
            suite = [line for line in suite if _key_of(line) != "suite"]
            return self._plan([*module.overrides, *module.setting], [*suite, *self._overrides])
        return self._plan([*module.overrides, *module.setting, *suite], self._overrides)

    def _plan(self, defaults: list[str], typed: list[str]) -> Plan:
        """A default gives way to a typed key, and to the typed option of its group."""
        defaults = [line for line in defaults if not tree.is_under(_key_of(line), tuple(self._named_keys))]
        if self._named_keys & {"baseline.precision", "baseline.optimize"}:
            defaults = [line for line in defaults if _key_of(line) != "baseline.resolved"]
        return self._check(Planner(self._composer, [*defaults, *typed], self._multirun).plan())


def _sections_of(keys: set[str]) -> set[str]:
    return {".".join(key.split(".")[:2]) for key in keys}


def describe(recording: Recording) -> list[str]:
    """Returns the sentences that say what was recorded, and what was not."""
    sentences = []
    for module in recording.modules:
        calls = units.counted(module.calls, "call")
        place = f"{Path(module.place.file).name}:{module.place.line}"
        sentence = f"Recorded {module.name} ({place}): {calls} in {module.time_s:.3g} s."
        if module.setting:
            sentence += f" The baseline is the script's own {' '.join(module.setting)}."
        if module.training:
            sentence += f" {_describe_training(module)}"
        elif module.is_trained:
            sentence += " Its weights change while the script runs, and those of its first call are measured."
        sentences.append(sentence)
    if not recording.has_finished and not any(module.training for module in recording.modules):
        sentences.append("The script was stopped, so its later calls were not seen. To record them, raise --seconds.")
    return [*sentences, *recording.left_out]


def _describe_training(module: RecordedModule) -> str:
    keys = set(map(_key_of, module.training))
    loss = "the loss that it returns" if "model.loss" in keys else "a loss of ours"
    optimizer = "the script's kind of optimizer" if "suite.train.optimizer" in keys else "an optimizer of ours"
    return f"The script trains it: suite=train steps on its largest call, with {loss} and {optimizer}."
