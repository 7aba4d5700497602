"""A program: what a mode makes of a module and a workload. Benchmarks time it, and an export saves it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_runner.backends.advice import snippet
from bench_runner.backends.notes import BuildNotes, columns_of
from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.spec import Usage
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import Unsupported

Forward = Callable[..., Any]
Writer = Callable[[Any, Path], None]  # saves an object in a file, which an export reads with `storage.read`


class Program:
    """A module's forward pass in one setting. A subclass says how it is saved.

    It must hold nothing that `forward` does not need. A trace or an engine has its own weights, and the module's
    would count in the peak memory beside them.
    """

    def __init__(self, config: Config, forward: Forward, notes: BuildNotes | None = None) -> None:
        self.config = config
        self.forward = forward  # with autocast. A timed loop calls this directly, which saves a Python call.
        self.notes = notes or BuildNotes(config)
        self.shapes: ShapeRange | None = None  # that it was built for. None if it takes whatever the module does.
        self.quantization: QuantizationJob | None = None  # if torchao quantized the module first
        self.unseen_bytes = 0  # what it holds outside torch's allocator
        self.build_s: float | None = None  # the time to build it, if that was only a part of `Mode.build`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def all_notes(self) -> list[BuildNotes]:
        """Returns the notes of its quantization and of its build, in that order."""
        if self.quantization:
            return [self.quantization, self.notes]
        return [self.notes]

    def columns(self) -> Figures:
        """Returns the columns that describe it. Some are known only after its first call."""
        return columns_of(self.all_notes())

    def advice(self, usage: Usage, input_axes: int) -> list[str]:
        """Returns the lines that build the same program from a user's `model`. They are the ones `show` prints."""
        return snippet(self.config.setting, usage, type(self.config.model), input_axes)

    def counters(self) -> dict[str, int]:
        """Returns running totals, by column. What is recorded is their growth during the timed steps."""
        return {}

    def save(self, path: Path) -> None:
        """Writes the one file of `save_artifact=true`."""
        raise NotImplementedError

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        """Writes what was built into an export's folder, and returns the code that loads it."""
        raise cannot_export(self.config)


def cannot_export(config: Config) -> Unsupported:
    return Unsupported(f"optimize={config.optimize.mode} cannot be exported, since its mode has no hand_over method.")
