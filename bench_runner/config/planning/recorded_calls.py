"""Gives an experiment the batch size of its script's calls, and refuses one that they cannot have."""

from pathlib import Path

from bench_runner.benchmarks.spec import ReplaySpec
from bench_runner.config.config import EXAMPLE, Config
from bench_runner.config.recording_file import read_facts
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.models.sources.script.spec import ScriptModel


def has_recorded_calls(config: Config) -> bool:
    return isinstance(config.model, ScriptModel) and not config.model.example


def plan_recorded_batch(config: Config, plain: Tree, has_batch_size: bool) -> None:
    """Sets `batch_size` in `plain` to that of the largest call, unless it was given."""
    facts = read_facts(Path(plain["model"]["recording"]))
    replays = [name for name, options in config.suite.items() if options.replays_calls]
    if any(config.sample_sources(name)[1] != EXAMPLE for name in replays):
        return
    if not has_batch_size:
        plain["batch_size"] = facts.batch_size
    for options in config.suite.values():
        is_resized = (options.batch_size or plain["batch_size"]) != facts.batch_size
        if options.generates and is_resized:
            raise UsageError(
                "A script's calls of generate keep their batches. Drop batch_size, or change it in the script."
            )
        if isinstance(options, ReplaySpec) and (is_resized or options.batch_sizes):
            raise UsageError(
                "A replay keeps the script's own batches. For another batch size, give suite=inference and batch_size."
            )
        if is_resized and facts.batch_axes is None:
            raise UsageError(
                f"The calls of {config.model.shown_name} have no axis of independent items, so they keep their size. "
                "Drop batch_size, or change it in the script."
            )
