"""What a runtime that reads ONNX must provide. Each one subclasses `Runtime`, in a folder of its own.

The folder `backends/NAME/` also holds the runtime's spec, and `in_NAME.py` with the class that runs one part. An export
gets a copy of that module, so it may import only `bench_runner.portable` and `bench_runner.status`.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.context import Context
from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnArrays, OnnxModel, OnnxPart
from bench_runner.portable.shapes import ShapeRange, Shapes

Batches = Iterable[Sequence[Tensor]]


class Runtime(ABC):
    """Loads, quantizes and inspects the ONNX parts of one program."""

    def __init__(self, config: Config, context: Context) -> None:
        self.config = config
        self.context = context
        self.shapes = ShapeRange(())  # that the graph holds for, once it is captured
        self.call_shapes: list[Shapes] = []  # of the real calls
        self.notes = BuildNotes(config)
        self.has_torch_between = False  # whether torch computes before or after a part, on the runtime's cores
        self.build_s = 0.0  # what the last `load_all` took, with the work that it found done in a cache

    @property
    def allows_tf32(self) -> bool:
        """Whether fp32 may be computed in TF32. On a GPU the runtimes do that by default, as cuDNN does."""
        return self.context.device.has_tf32 and self.config.precision.tf32 is not False

    @property
    def takes_arrays(self) -> bool:
        """Whether `runner` works on NumPy arrays, as it does on a CPU."""
        return self.context.device.torch_device.type == "cpu"

    @property
    def offers_row_scales(self) -> bool:
        """Whether `quantize` can give each row of an activation its own scale, in place of one for the batch."""
        return False

    @property
    @abstractmethod
    def runner(self) -> Callable[..., Any]:
        """The class in `in_NAME.py` that loads a part. A call returns new outputs, and may overlap with others.

        On a CPU it is made from the part's file and `threads`, and called with contiguous arrays.
        On a GPU it is made from the part, and called with contiguous tensors.
        """

    @abstractmethod
    def describe(self) -> Figures:
        """Returns its `runtime_version` and `provider`. Raises Unsupported if it cannot run here."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Returns the keywords of `runner`, as plain values."""

    @abstractmethod
    def quantize(self, part: OnnxPart, folder: Path, choice: FloatLayers, batches: Batches) -> Path:
        """Writes the part in int8, as a file that `load` takes. `batches` are its inputs to calibrate on."""

    @abstractmethod
    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        """Counts the convolutions and matrix products that the runtime built, by the type they compute in."""

    def as_loaded(self, part: OnnxPart) -> OnnxPart:
        """Returns the part with the file that `runner` takes."""
        return part

    def load(self, part: OnnxPart) -> RunPart:
        return self.start(self.as_loaded(part))

    def start(self, part: OnnxPart, **more_options: Any) -> RunPart:
        """Returns `runner` on the part's file as it is, for tensors."""
        if self.takes_arrays:
            return OnArrays(part, self.runner, **self.options(), **more_options)
        run: RunPart = self.runner(part, **self.options(), **more_options)
        return run

    def load_all(self, model: OnnxModel) -> list[RunPart]:
        """Loads each part, and keeps the time in `build_s`."""
        self.build_s = 0.0
        start = time.perf_counter()
        runs = [self.load(part) for part in model.parts]
        self.build_s += time.perf_counter() - start
        return runs

    def recipe(self) -> Recipe:
        """Returns the code that loads an export's parts."""
        start = self._runner_code()
        if self.takes_arrays:
            start = f"parts.OnArrays, runner={start}"
        return Recipe(
            [f"model = parts.load(folder, {start})"],
            computes_in_torch=self.has_torch_between,
            least=self.config.optimize.libraries[:1],
        )

    def numpy_code(self) -> list[str]:
        """Returns the code that loads an export's only part without torch."""
        threads = None
        if any(self.config.threads_of(benchmark) for benchmark in self.config.suite):
            threads = torch.get_num_threads()
        return [f"model = numpy_model.load(folder, {self._runner_code()}, threads={threads})"]

    def _runner_code(self) -> str:
        """Returns `runner` and its keywords, as the arguments of a call."""
        module = self.runner.__module__.rpartition(".")[2]
        options = "".join(f", {key}={value!r}" for key, value in self.options().items())
        return f"{module}.{self.runner.__name__}{options}"
