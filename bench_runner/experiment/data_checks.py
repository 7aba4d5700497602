"""Checks an experiment's data and ranks against its model and suite."""

from collections.abc import Iterator
from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.experiment.config import Config
from bench_runner.experiment.data_config import SyntheticData
from bench_runner.experiment.labels import model_label
from bench_runner.experiment.sources import suggest
from bench_runner.experiment.tree import Tree

_IS_FOLDER = {"image_folder": True, "segmentation_folder": True, "stems": True, "zip": False, "hdf5": False}


def settle_data_benchmarks(config: Config, plain: Tree) -> None:
    """Drops the benchmarks that are wanted only with real data."""
    for name, options in config.suite.benchmarks.items():
        if getattr(options, "only_with_data", None) and config.data.source == "synthetic":
            plain["suite"][name] = None


def suggest_demucs_optimizer(config: Config, plain: Tree) -> None:
    """Unless the user or the model's source has named another."""
    pipeline = plain["suite"].get("pipeline")
    if config.model.task_name == "separation" and pipeline is not None and "optimizer" not in pipeline:
        suggest(pipeline, optimizer="adam", lr=3e-4)


def check_data(config: Config, path: str | None) -> Iterator[str]:
    """Raises for what cannot apply, and yields a warning for what changes nothing."""
    data, benchmarks = config.data, config.suite.benchmarks
    if (task := config.model.task_name) not in data.tasks:
        raise UsageError(f"data={data.source} is for {data.tasks[0]}, and {model_label(config.tree())} does {task}.")
    if path and data.source in _IS_FOLDER and Path(path).is_dir() != _IS_FOLDER[data.source]:
        raise UsageError(
            f"data={data.source} takes a {'folder' if _IS_FOLDER[data.source] else 'file'}, which {path} is not."
        )
    if data.source == "synthetic" and data.collate == "uint8":
        raise UsageError("data.collate=uint8 needs real images. `bench-runner sample-data DIR` writes some.")
    if "validate" in benchmarks and data.source == "synthetic":
        raise UsageError("validate needs real data. Add data=stems, image_folder or another, with data.path.")
    if data != SyntheticData(source="synthetic") and not config.reads_data:
        yield "data changes nothing in this suite, which runs on noise. Use suite=pipeline, loader or validate."


def check_ranks(config: Config) -> None:
    if config.world_size > 1 and all(config.ranks_of(name) == 1 for name in config.suite.benchmarks):
        raise UsageError("world_size applies to train, pipeline and validate, and the suite runs none of them.")
    for name, options in config.suite.benchmarks.items():
        batch_size, ranks = config.batch_size_of(name), config.ranks_of(name)
        if options.shares_batch and batch_size % ranks:
            raise UsageError(
                f"batch_size={batch_size} is for all ranks together, so world_size={ranks} must divide it. "
                f"Try batch_size={-(-batch_size // ranks) * ranks}."
            )
