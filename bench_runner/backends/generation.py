"""What a mode is given to build an engine for `generate`, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Program, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.models.precision import DTYPES
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.generation import Engine


@dataclass(frozen=True)
class GenerationWork:
    """The calls of `generate` that an engine is built for. It must take others too, or refuse them."""

    calls: Sequence[Arguments]  # on the device, with their options. The first is a typical one.
    has_static_cache: bool  # whether a compiler may give the cache its full size from the start
    calibration: Callable[[], Sequence[Arguments]] = field(default=list)  # real calls that the check does not use
    # An engine's word error on those, against the model in fp32. None with synthetic input.
    word_error: Callable[[Engine], float] | None = None


class GenerationProgram(Program):
    """An engine, with what building it has shown. The code of its recipe leaves an `Engine` in `model`."""

    def __init__(self, config: Config, engine: Engine, notes: BuildNotes | None = None) -> None:
        super().__init__(config, engine.generate, notes)
        self.engine = engine


class EagerGeneration(GenerationProgram):
    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        autocast = self.config.precision.autocast
        code = f"model = generation.InTorch(model, autocast={autocast and DTYPES[autocast]})"
        return Recipe([code], takes_module=True, runs_side_by_side=True)
