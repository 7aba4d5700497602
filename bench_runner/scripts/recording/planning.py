"""Plans a sweep or a `fit` over the modules of a script."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.core import tree, units
from bench_runner.core.errors import UsageError
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.overrides import key_of, loader_overrides, overrides_for
from bench_runner.scripts.recording.record import DEFAULT_SECONDS, record_script
from bench_runner.scripts.recording.recording import RecordedModule, Recording
from bench_runner.scripts.recording.rehearsal import TWO_MODELS, refuse_unused_limits, rehearse
from bench_runner.scripts.running import ScriptError, announce
from bench_runner.store.store import Store

_OF_TRAINING = {"suite.train", "suite.pipeline", "world_size", "verify.steps"}
_OTHER_DATA = (
    "Give the data yourself with data=custom data.target=FILE.py:FUNCTION, which may return a Dataset, a DataLoader "
    "or any iterable of batches. suite=train needs none."
)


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
        self._named_keys = {*map(key_of, overrides), *preset_keys}
        if "model" in preset_keys:
            raise UsageError(TWO_MODELS.format("the preset, which names models"))
        sections = _sections_of(self._named_keys)
        self._inference_suite = inference_suite
        if "batch_size" in self._named_keys or "suite.inference" in sections:
            self._inference_suite = "inference"
        self._training_suite = "train"
        names_loader_key = any(key.startswith("data.") for key in self._named_keys) and "data" not in self._named_keys
        self._names_suite = names_loader_key or any(tree.is_under(key, ("suite",)) for key in self._named_keys)
        if "suite.pipeline" in sections or (names_loader_key and "suite.train" not in sections):
            self._training_suite = "pipeline"
        if names_loader_key and not sections & {"suite.inference", "suite.replay"}:
            self._inference_suite = "loader"
        if "suite.loader" in sections:
            self._training_suite = self._inference_suite = "loader"

    def record_and_plan(self, command: ScriptCommand, seconds: float | None, listener: Listener) -> Plan:
        """Runs the script once, and returns the experiments of its modules, the costliest first."""
        rehearsal = rehearse(self._overrides, self._plan_in_any_suite, names_suite=self._names_suite)
        planned = rehearsal.plan
        how_often = f"once, for at most {seconds or DEFAULT_SECONDS:g} s, to record its modules"
        if planned.config.dry_run:
            how_often += ", whose weights and calls the signatures stand for"
        announce(command, how_often, listener)
        store = Store(planned.config.output_dir)
        records_loaders = any(self._wants_loader(experiment.config) for experiment in planned.experiments)
        recording = record_script(
            command,
            store,
            seconds,
            listener,
            records_loaders=records_loaders,
            records_generate=rehearsal.records_generate,
        )
        for sentence in describe(recording):
            listener.note(sentence)
        refuse_unused_limits(self._overrides, recording)

        plans = []
        left_out = []
        ways_out = []
        for module in recording.modules:
            refusal = rehearsal.refusal_of(module)
            if refusal:
                left_out.append(refusal)
                continue
            try:
                plans += [self._plan_module(module, typed) for typed in _for_each_suite(self._overrides)]
            except _NoLoader as error:
                left_out.append(str(error))
                ways_out = [_OTHER_DATA]
        if not plans:
            raise ScriptError("\n  ".join([*left_out, *ways_out]))
        for sentence in left_out:
            listener.note(sentence)
        return Plan(
            experiments=[experiment for plan in plans for experiment in plan.experiments],
            warnings=tuple(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
        )

    def _wants_loader(self, config: Config) -> bool:
        takes_batches = config.reads_data or any(map(config.verifies_steps, config.suite))
        return takes_batches and not config.data.is_real and "data" not in self._named_keys

    def _plan_in_any_suite(self, lines: list[str], generates: bool) -> Plan:
        """Whether the script trains is not known yet."""
        if generates:
            return self._plan(["suite=generate"], lines)
        try:
            return self._plan([f"suite={self._inference_suite}"], lines)
        except UsageError:
            if not _sections_of(self._named_keys) & _OF_TRAINING:
                raise
        return self._plan([f"suite={self._training_suite}"], lines)

    def _plan_module(self, module: RecordedModule, typed: list[str]) -> Plan:
        """The first plan shows which benchmarks run, and so whether they need the script's optimizer and loader."""
        typed = overrides_for(module.generates, typed)
        if module.generates:
            return self._plan([*module.overrides, *module.setting, "suite=generate"], typed)
        suite = self._training_suite if module.training else self._inference_suite
        training = [line for line in module.training if not line.startswith("suite")]
        defaults = [*module.overrides, *module.setting, f"suite={suite}", *training]
        config = self._plan(defaults, typed).config
        if self._wants_loader(config):
            try:
                defaults += _loader_defaults(module, config)
            except _NoLoader:
                if config.reads_data:  # A loss curve can take the recorded calls instead.
                    raise
        optimizer = [line.removeprefix("suite.train.") for line in module.training if line.startswith("suite.train.")]
        trained = [name for name in ("train", "pipeline") if name in config.suite]
        # These go with the typed keys, since a default would give way to a typed `suite`.
        keys = [f"suite.{name}.{line}" for name in trained for line in optimizer]
        return self._plan(defaults, [*(line for line in keys if key_of(line) not in self._named_keys), *typed])

    def _plan(self, defaults: list[str], typed: list[str]) -> Plan:
        """A default gives way to a typed key, and to the typed option of its group."""
        defaults = [line for line in defaults if not tree.is_under(key_of(line), tuple(self._named_keys))]
        if self._named_keys & {"baseline.precision", "baseline.optimize"}:
            defaults = [line for line in defaults if key_of(line) != "baseline.resolved"]
        return self._check(Planner(self._composer, [*defaults, *typed], self._multirun).plan())


class _NoLoader(Exception):
    """A module cannot run on its script's loader."""


def _loader_defaults(module: RecordedModule, config: Config) -> list[str]:
    loader = module.loader
    assert loader is not None
    if loader.obstacle:
        raise _NoLoader(f"{module.name} cannot be measured with the script's loader, since {loader.obstacle}.")
    if not loader.inputs and any(options.runs_model for options in config.suite.values()):
        raise _NoLoader(
            f"{module.name} is given other tensors than those of the loader's batch, and only a cast or a new shape "
            "of the items can be repeated. Move the rest into the data set, the collate function or the module, or "
            "time the loader alone with suite=loader."
        )
    return loader_overrides(loader)


def _for_each_suite(overrides: list[str]) -> list[list[str]]:
    """Splits the overrides of a sweep over suites, each of which has defaults of its own."""
    for position, line in enumerate(overrides):
        if re.fullmatch(r"suite=\w+(,\w+)+", line):
            names = line.removeprefix("suite=").split(",")
            return [[*overrides[:position], f"suite={name}", *overrides[position + 1 :]] for name in names]
    return [overrides]


def _sections_of(keys: set[str]) -> set[str]:
    return {".".join(key.split(".")[:2]) for key in keys}


def describe(recording: Recording) -> list[str]:
    """Returns the sentences that say what was recorded, and what was not."""
    sentences = []
    for module in recording.modules:
        calls = units.counted(module.calls, "call")
        place = f"{Path(module.place.file).name}:{module.place.line}"
        name = f"{module.name}.generate" if module.generates else module.name
        sentence = f"Recorded {name} ({place}): {calls} in {module.time_s:.3g} s."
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
    keys = set(map(key_of, module.training))
    loss = "the loss that it returns" if "model.loss" in keys else "a loss of ours"
    optimizer = "the script's kind of optimizer" if "suite.train.optimizer" in keys else "an optimizer of ours"
    return f"The script trains it. A step has {loss} and {optimizer}, and suite=train takes its largest call."
