"""What a runtime that reads ONNX must provide. Each one subclasses `Runtime`, in a folder of its own.

The folder `backends/NAME/` also holds the runtime's spec, and `in_NAME.py` with the class that runs one part. An export
gets a copy of that module, so it may import only `bench_runner.portable` and `bench_runner.status`.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from bench_runner.backends.context import Context
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnnxModel, OnnxPart

Batches = Iterable[Sequence[Tensor]]


class Runtime(ABC):
    """Loads, quantizes and inspects the ONNX parts of one program."""

    # The class in `in_NAME.py`. It loads a part, is called with contiguous tensors and returns new ones.
    runner: ClassVar[Callable[..., RunPart]]

    def __init__(self, config: Config, context: Context) -> None:
        self.config = config
        self.context = context
        self.notes = BuildNotes(config)
        self.has_torch_between = False  # whether torch computes before or after a part, on the runtime's cores
        self.build_s = 0.0  # what the last `load_all` took, with the work that it found done in a cache

    @property
    def allows_tf32(self) -> bool:
        """Whether fp32 may be computed in TF32. On a GPU the runtimes do that by default, as cuDNN does."""
        return self.context.device.has_tf32 and self.config.precision.tf32 is not False

    @abstractmethod
    def describe(self) -> Figures:
        """Returns its `runtime_version` and `provider`. Raises Unsupported if it cannot run here."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Returns the keywords of `runner`, as plain values."""

    @abstractmethod
    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        """Writes the part in int8, as a file that `load` takes. `batches` are its inputs to calibrate on."""

    @abstractmethod
    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        """Counts the convolutions and matrix products that the runtime built, by the type they compute in."""

    def as_loaded(self, part: OnnxPart) -> OnnxPart:
        """Returns the part with the file that `runner` takes."""
        return part

    def load(self, part: OnnxPart) -> RunPart:
        return type(self).runner(self.as_loaded(part), **self.options())

    def load_all(self, model: OnnxModel) -> list[RunPart]:
        """Loads each part, and keeps the time in `build_s`."""
        self.build_s = 0.0
        start = time.perf_counter()
        runs = [self.load(part) for part in model.parts]
        self.build_s += time.perf_counter() - start
        return runs

    def recipe(self) -> Recipe:
        """Returns the code that loads an export's parts."""
        runner = type(self).runner
        module = runner.__module__.rpartition(".")[2]
        options = "".join(f", {key}={value!r}" for key, value in self.options().items())
        return Recipe(
            [f"model = parts.load(folder, {module}.{runner.__name__}{options})"],
            computes_in_torch=self.has_torch_between,
            least=self.config.optimize.libraries[:1],
        )
