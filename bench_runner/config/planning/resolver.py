"""Turns a plain config into an experiment: validates it, fills in what follows from it, pins its files and signs it."""

import os
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.compose.overrides import Change
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.keys import keys_of
from bench_runner.config.output_dir import with_home
from bench_runner.config.planning.data_checks import check_data, check_limits, check_ranks, drop_data_benchmarks
from bench_runner.config.planning.examples import take_batch_size_from_example
from bench_runner.config.planning.generation import let_processor_make_input, settle_decoding
from bench_runner.config.planning.model_sources import resolve_source, suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.config.planning.real_calls import plan_real_calls
from bench_runner.config.planning.recorded_calls import has_recorded_calls, plan_recorded_batch
from bench_runner.config.planning.sizes import check_sizes, let_typed_sizes_apply, write_out_defaults
from bench_runner.config.roles import Role
from bench_runner.config.signature import signature
from bench_runner.config.validation import CachingValidator
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree


class Resolver:
    """Resolves the configs of one sweep. What they have in common is validated, found and hashed once."""

    def __init__(
        self,
        composer: Composer,
        groups: GroupChoices,
        warn: Callable[[Iterable[str]], None],
    ) -> None:
        self.pinner = FilePinner(composer.config_dirs)
        self.samples_data = False  # whether some experiment calibrates or verifies on `data`
        self._composer = composer
        self._groups = groups
        self._warn = warn
        self._validate = CachingValidator()
        self._absolute = cache(_absolute)
        self._is_folder = cache(os.path.isdir)

    def resolve(self, plain: Tree, has_batch_size: bool, typed_keys: Collection[str]) -> Experiment:
        """Returns the experiment of a config, which is changed on the way. Raises UsageError if it cannot run.

        Without `has_batch_size`, the model's example may decide the batch size.
        """
        self._fill_in(plain, typed_keys)
        config = self._with_benchmark_defaults(plain)

        stored = config.plain()
        write_out_defaults(config, stored)
        self._warn(check_sizes(config, stored))
        self.pinner.pin(stored)
        replays = [name for name, options in config.suite.items() if options.replays_calls]
        for name in replays:
            plan_real_calls(config, name, stored, has_batch_size)
        if has_recorded_calls(config):
            plan_recorded_batch(config, stored, has_batch_size)
        elif not has_batch_size and len(replays) < len(config.suite):
            take_batch_size_from_example(config, stored)

        self._warn(check_data(config, stored["data"].get("path")))
        self.samples_data |= any(config.sample_set(benchmark) for benchmark in config.suite)
        if config.world_size > 1:  # The batch size may have come from the model's example.
            check_ranks(self._validate(stored))
        check_limits(config)
        return Experiment(signature(stored), stored)

    def _fill_in(self, plain: Tree, typed_keys: Collection[str]) -> None:
        """Fills in the folders, what the model's source knows, and the baseline's settings."""
        let_processor_make_input(plain)
        settle_decoding(self._validate(plain), plain)
        as_written = self._validate(plain)
        plain["model"] = as_written.model.model_dump(mode="json")
        plain["pins"] = dict(as_written.pins)
        self._make_folders_absolute(as_written, plain)
        drop_data_benchmarks(as_written, plain)
        let_typed_sizes_apply(plain, typed_keys)
        self._warn(resolve_source(plain, self.pinner))
        if as_written.verify.input:
            self._locate_input(as_written, plain)
        baseline = as_written.baseline
        if baseline.resolved is None:
            sections = {
                "precision": self._baseline_section("precision", baseline.precision),
                "optimize": self._baseline_section("optimize", baseline.optimize),
            }
            tree.put(plain, "baseline.resolved", sections)

    def _locate_input(self, config: Config, plain: Tree) -> None:
        path = self.pinner.locate(plain, "verify.input")
        others = [name for name, options in config.suite.items() if options.verifies and not options.replays_calls]
        if path.is_dir() and others:
            raise UsageError(
                f"verify.input: {path} is a folder, which only suite=replay and generate take. "
                f"For {others[0]}, give one file, or data."
            )

    def _make_folders_absolute(self, config: Config, plain: Tree) -> None:
        if tree.may_hold(plain, "~"):
            for key in keys_of(plain).having(Role.LOCATION):
                with_home(key, tree.get(plain, key) or "")  # raises for a home folder that does not exist
        plain["output_dir"] = self._absolute(config.output_dir)
        plain["workdir"] = self._absolute(config.workdir or ".")
        if "model.recording" in config.pins and not self._is_folder(plain["workdir"]):  # It needs no script's folder.
            plain["workdir"] = self._absolute(".")
        if not config.snapshot and not self._is_folder(plain["workdir"]):
            raise UsageError(f"workdir={plain['workdir']} is not a folder. Set workdir=. to use the current one.")

    def _baseline_section(self, group: str, option: str) -> Any:
        """Returns the section that an option of a group stands for in today's conf/."""
        try:
            choice = self._groups.as_override(Change(group, option))
            return self._composer.compose((choice,), skip_missing=True).from_group(group)[group]
        except UsageError as error:
            raise UsageError(f"baseline.{error}") from None

    def _with_benchmark_defaults(self, plain: Tree) -> Config:
        """Returns the typed config, with the defaults that each benchmark takes from the model."""
        config = self._validate(plain)
        for name, options in config.suite.items():
            defaults = options.defaults_for(config.model)
            if defaults:
                suggest(plain["suite"][name], **defaults)
                config = self._validate(plain)
        return config


def _absolute(folder: str) -> str:
    return str(Path(folder).expanduser().absolute())
