"""Plans a sweep: from overrides to resolved, validated and signed experiments."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench_runner.errors import UsageError, nearest
from bench_runner.experiment import grid, hydra_launcher, interpolation, keys, tree
from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.composer import Composed, Composer
from bench_runner.experiment.data_checks import (
    check_data,
    check_ranks,
    settle_data_benchmarks,
    suggest_demucs_optimizer,
)
from bench_runner.experiment.derived import forget_derived
from bench_runner.experiment.experiment import Experiment, Plan
from bench_runner.experiment.grid import Axes, Point, Preset
from bench_runner.experiment.groups import paths_of
from bench_runner.experiment.output_dir import with_home
from bench_runner.experiment.overrides import NotInSuite, Setting, apply_setting, check_count, parse_override
from bench_runner.experiment.pins import Pinner
from bench_runner.experiment.signature import signature
from bench_runner.experiment.sizes import check_sizes, let_typed_sizes_apply, write_out_defaults
from bench_runner.experiment.sources import resolve_source
from bench_runner.experiment.tree import Tree
from bench_runner.experiment.validation import known_keys, validate


def plan_sweep(
    overrides: Sequence[str],
    multirun: bool = True,
    config_dirs: Sequence[Path] = (),
    config_name: str | None = None,
) -> Plan:
    return Planner(Composer(config_dirs, config_name), overrides, multirun).plan()


class Planner:
    def __init__(self, composer: Composer, overrides: Sequence[str], multirun: bool) -> None:
        self._composer = composer
        self._pinner = Pinner(composer.config_dirs)
        self._warnings: dict[str, None] = {}
        self._lines: dict[tuple[str, str, str], str] = {}
        self._unused: dict[str, NotInSuite] = {}
        self._used: set[str] = set()

        axes = [parse_override(hydra_launcher.translate_override(line), composer.options) for line in overrides]
        self._typed: Axes = {axis.key: axis for axis in axes}
        steering = [self._typed.pop(key) for key in list(self._typed) if tree.is_under(key, ("sweep", "hydra"))]
        if any(len(axis.values) > 1 for axis in steering):
            raise UsageError("One command takes one sweep preset, and cannot sweep over its keys.")
        self._preset_point = tuple(axis.settings()[0] for axis in steering)
        self._preset, hydra_multirun = self._read_preset()
        for key, axis in self._typed.items():
            if len(axis.values) > 1 and not (multirun or hydra_multirun):
                raise UsageError(f"{key} has {len(axis.values)} values. To sweep over them, add -m.")

    def plan(self) -> Plan:
        """The sweep over today's conf/."""
        return self._finish((0, self._fresh(point)) for point in grid.expand(self._preset, self._typed))

    def derive(self, stored: Sequence[Tree]) -> Plan:
        """The sweep over stored configs. conf/ gives only the groups that are typed and the sweep-wide keys."""
        points = list(grid.expand(self._preset, self._typed))
        check_count(len(stored) * len(points))
        return self._finish(
            (origin, self._derived(config, point)) for origin, config in enumerate(stored) for point in points
        )

    def relaunch(self, stored: Tree) -> Tree:
        """A stored config with the typed changes to its launcher, which are all that may be typed."""
        for key, axis in self._typed.items():
            if not tree.is_under(key, ("launcher", "output_dir")) or len(axis.values) > 1:
                raise UsageError(f"resume takes one value for each launcher key, not {key}. See `reproduce`.")
        choices, settings = self._split(tuple(axis.settings()[0] for axis in self._typed.values()))
        config = stored | {"launcher": tree.copy(stored["launcher"])}
        if choices:
            chosen = self._composer.compose(choices).config["launcher"]
            config["launcher"] = (config["launcher"] if chosen["kind"] == config["launcher"]["kind"] else {}) | chosen
        for setting in settings:
            if setting.key != "output_dir":
                apply_setting(config, setting)
        return stored | {"launcher": validate(config).launcher.model_dump(mode="json")}

    def _read_preset(self) -> tuple[Preset, bool]:
        choices, settings = self._split(self._preset_point)
        composed = self._composer.compose(choices)
        if composed.config.get("sweep") == {}:
            raise UsageError(f"The preset {composed.choices['sweep']} is empty. Give it a `grid` or `combinations`.")
        config = tree.copy(composed.config)
        for setting in settings:
            apply_setting(config, setting)
        section, hydra = config.get("sweep") or {}, config.get("hydra") or {}
        if not isinstance(section, dict):
            raise UsageError("Choose a preset on the command line, as sweep=NAME.")
        params = tree.get(hydra, "sweeper.params") or {}
        for key, _ in tree.leaves(hydra):
            if not tree.is_under(key, ("mode", "sweeper.params", "launcher")):
                raise UsageError(
                    f"hydra.{key} has no effect here: bench-runner schedules the jobs and keeps the results. "
                    "See output_dir, launcher and --config-dir."
                )
        section = {**section, "grid": {**params, **(section.get("grid") or {})}} if params else section
        preset = Preset.parse(section, self._composer.options)
        valid = list(dict.fromkeys(known_keys()))
        for entry in preset.exclude:
            for key, axis in entry.items():
                if self._composer.is_group(key):
                    self._split(tuple(axis.settings()))
                elif key not in valid and not tree.is_under(key, keys.FREE_FORM):
                    raise UsageError(f"sweep.exclude names the unknown key {key}. {nearest(key, valid)}")
        return preset, hydra.get("mode") == "MULTIRUN"

    def _split(self, point: Point) -> tuple[tuple[str, ...], list[Setting]]:
        """A point's group choices, as Hydra overrides, and its other settings."""
        choices, settings = [], []
        for setting in point:
            if self._composer.is_group(setting.key) and not isinstance(setting.value, dict):
                choices.append(self._choice_line(setting))
            else:
                settings.append(setting)
        return tuple(choices), settings

    def _choice_line(self, setting: Setting) -> str:
        cache_key = (setting.prefix, setting.key, repr(setting.value))
        if cache_key not in self._lines:
            if setting.prefix == "~" or setting.value is None:
                line = f"~{setting.key}" if setting.key != "sweep" else "sweep=[]"
            else:
                options = setting.value if isinstance(setting.value, list) else [setting.value]
                for option in options:
                    self._composer.check_option(setting.key.partition("@")[0], str(option))
                quoted = ",".join(json.dumps(str(option), ensure_ascii=False) for option in options)
                value = f"[{quoted}]" if isinstance(setting.value, list) else quoted
                # `+sweep=demo` is how Hydra users add a group; ours are all on the defaults list already.
                listed = setting.key in self._composer.compose(()).choices
                line = f"{'' if listed else setting.prefix}{setting.key}={value}"
            self._lines[cache_key] = line
        return self._lines[cache_key]

    def _fresh(self, point: Point) -> Tree | None:
        choices, settings = self._split(point)
        composed = self._composer.compose(self._split(self._preset_point)[0] + choices)
        config: Tree = tree.copy(composed.config)
        _label_model(config, composed)
        self._apply(config, settings)
        config = interpolation.resolve(config)
        return None if self._is_excluded(config, composed) else config

    def _derived(self, stored: Tree, point: Point) -> Tree | None:
        choices, settings = self._split(point)
        composed = self._composer.compose(choices)
        config: Tree = tree.copy(stored)
        groups = [setting.key for setting in point if setting not in settings]
        for key in (*keys.SWEEP_WIDE, "launcher"):
            config[key] = tree.copy(composed.config[key])
        for group in groups:
            config[group] = {}
        for path, content in composed.files:
            if path.partition("/")[0] in groups:
                tree.merge(config, content)
        if "model" in groups:
            _label_model(config, composed)
        forget_derived(config, stored, tuple(setting.key for setting in point))
        self._apply(config, settings)
        if "${" not in repr(stored):  # In a stored config that is text, and must not be resolved again.
            config = interpolation.resolve(config)
        return None if self._is_excluded(config, composed) else config

    def _apply(self, config: Tree, settings: list[Setting]) -> None:
        hydra_launcher.adopt_section(config)
        for key in ("sweep", "hydra"):
            config.pop(key, None)
        for setting in settings:
            if tree.is_under(setting.key, ("pins", "snapshot")):
                raise UsageError(f"{setting.key} is filled in from the files that the config names, and cannot be set.")
            try:
                apply_setting(config, setting)
                self._used.add(setting.key)
            except NotInSuite as error:  # Fine, if another point of the sweep runs that benchmark.
                self._unused[setting.key] = error

    def _is_excluded(self, config: Tree, composed: Composed) -> bool:
        def value_of(key: str) -> Any:
            if key in composed.choices:
                return composed.choices[key]
            if key == "chunk_size":
                return config.get(key) or tree.get(config, "model.default_chunk_size")
            return tree.get(config, key)

        return any(
            all(
                _comparable(key, value_of(key)) in [_comparable(key, value) for value in axis.values]
                for key, axis in entry.items()
            )
            for entry in self._preset.exclude
        )

    def _finish(self, configs: Iterable[tuple[int, Tree | None]]) -> Plan:
        # Points that resolve to the very same config are measured once.
        unique: dict[tuple[str, str], tuple[int, Experiment]] = {}
        for origin, config in configs:
            if config is not None:
                experiment = self._resolve(config)
                unhashed = [paths_of(experiment.config), *(tree.get(experiment.config, key) for key in keys.UNHASHED)]
                unique.setdefault((experiment.signature, repr(unhashed)), (origin, experiment))
        experiments = [experiment for _, experiment in unique.values()]
        if not experiments:
            raise UsageError("The preset's `exclude` leaves no experiment to run.")
        for key, error in self._unused.items():
            if key not in self._used:
                raise error
        for key in (*keys.SWEEP_WIDE, "launcher.kind", "launcher.wait"):
            if len({tree.get(experiment.config, key) for experiment in experiments}) > 1:
                raise UsageError(f"{key} holds for the whole sweep, so it takes one value.")
        return Plan(experiments, tuple(self._warnings), tuple(origin for origin, _ in unique.values()))

    def _option(self, group: str, name: str) -> Any:
        try:
            return self._composer.compose((self._choice_line(Setting(group, name)),)).config[group]
        except UsageError as error:
            raise UsageError(f"baseline.{error}") from None

    def _resolve(self, plain: Tree) -> Experiment:
        typed = validate(plain)
        plain["model"] = typed.model.model_dump(mode="json")
        plain["pins"] = dict(typed.pins)
        for key in keys.PATHS if "'~" in repr(plain) else ():
            with_home(key, tree.get(plain, key) or "")
        for key, folder in (("output_dir", typed.output_dir), ("workdir", typed.workdir or ".")):
            plain[key] = str(Path(folder).expanduser().absolute())
        if not typed.snapshot and not Path(plain["workdir"]).is_dir():
            raise UsageError(f"workdir={plain['workdir']} is not a folder. Set workdir=. to use the current one.")
        settle_data_benchmarks(typed, plain)
        let_typed_sizes_apply(plain, self._typed)
        self._warnings.update(dict.fromkeys(resolve_source(plain, self._pinner)))
        if typed.verify.input:
            self._pinner.locate(plain, "verify.input")
        if typed.baseline.resolved is None:
            resolved = {
                group: self._option(group, getattr(typed.baseline, group)) for group in ("precision", "optimize")
            }
            tree.put(plain, "baseline.resolved", resolved)
        suggest_demucs_optimizer(typed, plain)
        config = validate(plain)
        stored = config.tree()
        write_out_defaults(config, stored)
        self._warnings.update(dict.fromkeys(check_sizes(validate(stored))))
        self._pinner.pin(stored)
        self._warnings.update(dict.fromkeys(check_data(config, stored["data"].get("path"))))
        check_ranks(config)
        return Experiment(signature(stored), stored)


def _label_model(config: Tree, composed: Composed) -> None:
    if isinstance(config.get("model"), dict) and not config["model"].get("label"):
        config["model"]["label"] = composed.choices.get("model")


def _comparable(key: str, value: Any) -> Any:
    if key.endswith("chunk_size") and value is not None:
        try:
            return Chunk.parse(value)
        except ValueError as error:
            raise UsageError(f"{key}={value} is not valid: {error}.") from None
    return value
