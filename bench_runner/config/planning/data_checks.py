"""Checks an experiment's data, ranks and limits on quality against its model and suite."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.config.config import Config
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.data.sources.spec import SyntheticData

UNUSED_DATA = "data changes nothing in this suite, which runs on noise. Use suite=pipeline, loader or validate."


@cache
def _default_data() -> SyntheticData:
    return SyntheticData(source="synthetic")


def drop_data_benchmarks(config: Config, plain: Tree) -> None:
    """Drops the benchmarks that are wanted only with real data, if there is none."""
    for name, options in config.suite.items():
        if getattr(options, "only_with_data", None) and not config.data.is_real:
            plain["suite"][name] = None


def check_data(config: Config, path: str | None) -> Iterator[str]:
    """Raises for what cannot apply, and yields a warning for what changes nothing."""
    data = config.data
    task = config.model.task_name
    if task not in data.tasks:
        raise UsageError(f"data={data.source} is for {data.tasks[0]}, and {config.model.shown_name} does {task}.")
    if path and data.is_folder is not None and Path(path).is_dir() != data.is_folder:
        kind = "folder" if data.is_folder else "file"
        raise UsageError(f"data={data.source} takes a {kind}, which {path} is not.")
    if not data.is_real and data.collate == "uint8":
        raise UsageError("data.collate=uint8 needs real images. `bench-runner sample-data DIR` writes some.")
    for name, options in config.suite.items():
        if options.needs_real_data and not data.is_real:
            raise UsageError(f"{name} needs real data. Add data=stems, image_folder or another, with data.path.")
    if data != _default_data() and not config.reads_data:
        yield UNUSED_DATA


def check_ranks(config: Config) -> None:
    """Raises if `world_size` would change nothing, or does not divide a batch."""
    if config.world_size > 1 and all(config.ranks_of(name) == 1 for name in config.suite):
        raise UsageError("world_size applies to train, pipeline and validate, and the suite runs none of them.")
    for name, options in config.suite.items():
        batch_size = config.batch_size_of(name)
        ranks = config.ranks_of(name)
        if options.shares_batch and batch_size % ranks:
            next_multiple = (batch_size // ranks + 1) * ranks
            raise UsageError(
                f"batch_size={batch_size} is for all ranks together, so world_size={ranks} must divide it. "
                f"Try batch_size={next_multiple}."
            )


def check_limits(config: Config) -> None:
    """Raises for a limit on quality that the model's task has no measure for, and for steps that nothing takes."""
    if config.verify.steps and not any(isinstance(options, TrainSpec) for options in config.suite.values()):
        raise UsageError("verify.steps checks a loss curve, and the suite trains nothing. Add suite=train, or drop it.")
    if config.verify.steps and not config.verify.enabled:
        raise UsageError("verify.enabled=false checks nothing, so verify.steps cannot apply. Drop one of the two.")
    verify = config.verify
    judges_words = [options.generates and options.replays_calls for options in config.suite.values()]
    if verify.max_wer and not all(judges_words):
        raise UsageError(
            "A limit on the word error needs suite=generate, with real prompts or recordings as verify.input."
        )
    if all(judges_words) and (verify.min_agreement or verify.min_snr_db or verify.min_cosine):
        raise UsageError("Generated texts are judged by their words. Use verify.max_wer, or --max-wer in tune.")
    task = config.model.task_name
    if config.verify.min_agreement and task == "separation":
        raise UsageError(
            f"verify.min_agreement needs labels, and {config.model.shown_name} has the task {task}. "
            "Use verify.min_snr_db or verify.min_cosine, or set model.task."
        )
