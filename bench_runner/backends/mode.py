"""A mode: a back end, as it runs in a worker. It turns a module and a workload into a `Program`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.backends.context import Context
from bench_runner.backends.generation import EagerGeneration, GenerationProgram, GenerationWork
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Forward, Program, Writer, cannot_export
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.workload import Workload
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.models.precision import DTYPES, with_autocast
from bench_runner.portable.generation import InTorch


class Mode:
    """Eager PyTorch, and the base of every other back end. One mode may build several programs.

    A simple back end overrides `wrap`, and perhaps `save` and `hand_over`. One that needs the whole workload, or keeps
    something for each program, overrides `build` and returns a `Program` of its own class.
    """

    replays_graphs = False  # A replayed CUDA graph allocates nothing, so its memory shows only while it is recorded.
    hides_operators = False  # Then the proof that the precision applies comes from watching the module run eagerly.
    applies_precision = False  # It quantizes by its own means, and proves its precision through `note_types`.
    changes_module = False  # It changes the module's parts in place, so it does not matter who calls them.
    unseen_bytes = 0  # what it holds outside torch's allocator, besides what its programs count
    context: Context  # set before the first `build`

    def __init__(self, config: Config, device_type: str) -> None:
        self.config = config
        self.spec = config.optimize
        self.device_type = device_type
        self.notes = BuildNotes(config)  # what `note_types` is told

    def build(self, module: nn.Module, workload: Workload) -> Program:
        """Returns the module's program for these calls."""
        return WrappedModule(self, self.wrap(module, workload.example.tensors))

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Forward:
        """Returns the forward pass to time, autocast included."""
        return with_autocast(module, self.config.precision, self.device_type)

    def build_generation(self, model: Any, work: GenerationWork) -> GenerationProgram:
        """Returns the engine for a model of transformers, if the spec says that the mode `generates`."""
        autocast = self.config.precision.autocast
        return EagerGeneration(self.config, InTorch(model, DTYPES[autocast] if autocast else None))

    def takes_call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the mode suits a module that the user's step calls with these arguments."""
        return not kwargs and all(isinstance(x, Tensor) for x in args)

    def confirm(self, step: Callable[[], None]) -> None:
        """Raises Unsupported if steps do not run in this mode. It may take an untimed step to find out."""

    def save(self, path: Path) -> None:
        """Writes what `wrap` built as the one file of `save_artifact=true`."""
        raise NotImplementedError

    def hand_over(self, folder: Path) -> Recipe:
        """Writes what `wrap` built into an export's folder, and returns the code that loads it."""
        if type(self) is not Mode:  # Eager's recipe would export a subclass as something that was not measured.
            raise cannot_export(self.config)
        return Recipe(self.autocast_code(), takes_module=True, runs_side_by_side=True)

    def autocast_code(self) -> list[str]:
        """Returns the lines of a recipe that put `model` under the experiment's autocast."""
        autocast = self.config.precision.autocast
        if not autocast:
            return []
        return [f"model = precision.in_autocast(model, {self.device_type!r}, {DTYPES[autocast]})"]

    def counters(self) -> dict[str, int]:
        """Returns running totals, by column. What is recorded is their growth during the timed steps."""
        return {}

    def figures(self) -> Figures:
        """Returns the columns that are known after the last step."""
        return {}

    def note_types(self, layers: Mapping[str, int]) -> None:
        """Records how many layers compute in each type. Raises Unsupported if none does in the experiment's."""
        self.notes.note_types(layers)


class WrappedModule(Program):
    """The program that `Mode.wrap` returned. Its mode saves it."""

    def __init__(self, mode: Mode, forward: Forward) -> None:
        super().__init__(mode.config, forward)
        self._mode = mode
        # `wrap` may leave what it built in the mode's attributes, where the next `wrap` replaces it.
        self._mode_after_wrap = copy.copy(mode)

    def save(self, path: Path) -> None:
        self._mode.save(path)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        return self._mode_after_wrap.hand_over(folder)
