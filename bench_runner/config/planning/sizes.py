"""Checks an experiment's batch and chunk sizes against its model, and settles their spelling."""

from collections.abc import Collection, Iterator

from bench_runner.benchmarks.spec import ReplaySpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.models.spec import LOSSES, UsersModel

UNUSED_CHUNK = "chunk_size changes nothing, because model.input has no axis named chunk."


def write_out_defaults(config: Config, plain: Tree) -> None:
    """Makes `plain` the same whether or not a default was typed, and however a square was written."""
    model = config.model
    plain["chunk_size"] = config.chunk_size or model.default_chunk_size
    plain["model"]["loss"] = model.loss or LOSSES[model.task_name][0]
    if isinstance(model, UsersModel) and not model.makes_own_input:
        plain["model"]["input"] = [spec.model_dump() for spec in model.inputs]
    if any(options.aspect for options in config.suite.values()):  # Then a lone side is no square.
        return
    if model.task_name == "separation":
        return
    for section in (plain, *plain["suite"].values()):
        if section and section["chunk_size"]:
            sides = Chunk.parse(section["chunk_size"]).sides
            if len(sides) == 2 and sides[0] == sides[1]:
                section["chunk_size"] = sides[0]


def let_typed_sizes_apply(plain: Tree, typed_keys: Collection[str]) -> None:
    """Clears the suite's sizes where no benchmark would use a typed size, as in `suite=regseg chunk_size=256`."""
    benchmarks = {name: options for name, options in plain["suite"].items() if options is not None}
    for key in ("batch_size", "chunk_size"):
        if key not in typed_keys or any(options.get(key) is None for options in benchmarks.values()):
            continue
        sized_by_suite = [name for name in benchmarks if f"suite.{name}.{key}" not in typed_keys]
        if not sized_by_suite:
            raise UsageError(f"{key} has no effect, because each benchmark is given its own.")
        for name in sized_by_suite:
            benchmarks[name][key] = None


def check_sizes(config: Config, plain: Tree) -> Iterator[str]:
    """Raises for a size that cannot apply, and yields a warning for one that changes nothing.

    The chunk sizes are those that `write_out_defaults` gave `plain`.
    """
    config = config.model_copy(update={"chunk_size": plain["chunk_size"]})
    for name, options in config.suite.items():
        options.check(config.model)
        chunk = config.with_options(name, chunk_size=plain["suite"][name]["chunk_size"]).chunk_of(name)
        if isinstance(options, ReplaySpec) and options.batch_sizes and config.batch_size_of(name) != 1:
            yield "batch_size changes nothing in replay, because suite.replay.batch_sizes is given."
        if config.model.makes_own_input or (options.generates and options.replays_calls):
            continue
        if isinstance(config.model, UsersModel):
            if options.replays_calls and chunk is None:  # The real calls have their own sizes.
                continue
            yield from _check_against_input(config.model, config.batch_size_of(name), chunk)
        elif chunk is not None:
            _check_against_task(config, chunk)


def _check_against_task(config: Config, chunk: Chunk) -> None:
    """Raises for an image's size on a model of audio, and for a duration on a model of images."""
    takes_audio = config.model.task_name == "separation"
    if takes_audio and len(chunk.sides) == 2:
        wanted = "audio: give samples (131584) or seconds (7.8s)"
    elif not takes_audio and chunk.seconds is not None:
        wanted = "images: give a side (224) or height and width (512x1024)"
    else:
        return
    raise UsageError(
        f"chunk_size={chunk.spelling} does not suit {config.model.shown_name}, which takes {wanted}. "
        "A sweep preset can give each model its own sizes."
    )


def _check_against_input(model: UsersModel, batch_size: int, chunk: Chunk | None) -> Iterator[str]:
    """Checks the sizes against the axes that `model.input` names `batch` and `chunk`."""
    chunk_axes = max(spec.shape.count("chunk") for spec in model.inputs)
    if all("batch" not in spec.shape for spec in model.inputs) and batch_size != 1:
        raise UsageError(
            f"batch_size={batch_size} would not reach the model, because model.input has no axis named batch."
        )
    if chunk is None:
        if chunk_axes:
            raise UsageError("The model's input has a chunk axis, so give chunk_size.")
    elif not chunk_axes:
        yield UNUSED_CHUNK
    elif len(chunk.sides) == 2 and chunk_axes != 2:
        raise UsageError(f"chunk_size={chunk.spelling} needs two axes named chunk in model.input.")
    elif chunk.seconds is not None and model.task != "separation" and model.sample_rate is None:
        raise UsageError(f"chunk_size={chunk.spelling} needs model.task=separation or model.sample_rate.")
