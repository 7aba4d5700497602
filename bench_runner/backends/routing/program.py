"""The program of a workload of many sizes: programs for ranges of shapes, and eager PyTorch for every other call."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Forward, Program, Writer
from bench_runner.backends.recipe import Recipe, combined_needs
from bench_runner.backends.workload import Call
from bench_runner.config.config import Config
from bench_runner.portable.by_length import Splitter
from bench_runner.portable.routing import ByShape, BySize
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import DataDependentBranch, NotFast


@dataclass(frozen=True, eq=False)
class Destination:
    """Where a route leads: one mode's programs, each with the shapes that it was proven for."""

    programs: Sequence[tuple[ShapeRange, Program]]
    splitter: Splitter | None = None

    def forward(self) -> Forward:
        forward = ByShape([(shapes, program.forward) for shapes, program in self.programs])
        if self.splitter:
            return self.splitter.around(forward)
        return forward

    def takes(self, call: Call) -> bool:
        pieces = [list(call.tensors)]
        if self.splitter:
            pieces = [self.splitter.cut(call.tensors, group) for group in self.splitter.groups(call.tensors)]
        return all(any(shapes.covers([x.shape for x in piece]) for shapes, _ in self.programs) for piece in pieces)


Routes = dict[int, Destination | None]  # by the first size of each. None is eager PyTorch.


class RoutedProgram(Program):
    """Sends each call along its route. It holds the module, as a user's program does that applies an export."""

    def __init__(self, config: Config, module: nn.Module, routes: Routes, covered_share: float) -> None:
        """`covered_share` of the workload's calls have a program."""
        super().__init__(config, self._forward)
        self._module = module
        self._routes = routes
        self._destinations = [destination for destination in dict.fromkeys(routes.values()) if destination]
        self._programs = [program for destination in self._destinations for _, program in destination.programs]
        self.ranges = [shapes for destination in self._destinations for shapes, _ in destination.programs]
        self.splits_by_length = any(destination.splitter for destination in self._destinations)
        forwards: dict[Destination | None, Forward] = {target: target.forward() for target in self._destinations}
        self._fast = BySize({size: forwards.get(destination) for size, destination in routes.items()})
        self._covered_share = covered_share
        self._fast_calls = 0
        self._other_branches = 0
        self.unseen_bytes = sum(program.unseen_bytes for program in self._programs)
        builds_s = [program.build_s for program in self._programs if program.build_s is not None]
        if len(builds_s) == len(self._programs):
            self.build_s = sum(builds_s)
        self.notes.guarded_lines = [line for program in self._programs for line in program.notes.guarded_lines]
        self.notes.facts["proven_shapes"] = [shapes.describe() for shapes in self.ranges]

    def _forward(self, *inputs: Tensor) -> Any:
        try:
            output = self._fast(*inputs)
        except NotFast:
            return self._module(*inputs)
        except DataDependentBranch:
            self._other_branches += 1
            return self._module(*inputs)
        self._fast_calls += 1
        return output

    def all_notes(self) -> list[BuildNotes]:
        branch_share = self._other_branches / max(1, self._fast_calls + self._other_branches)
        self.notes.facts["fast_call_share"] = self._covered_share * (1 - branch_share)
        return [*(notes for program in self._programs for notes in program.all_notes()), *super().all_notes()]

    def counters(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for program in self._programs:
            totals.update(program.counters())
        return dict(totals)

    def save(self, path: Path) -> None:
        """Writes the only program's file, or an archive of each program's."""
        if len(self._programs) == 1:
            self._programs[0].save(path)
            return
        with zipfile.ZipFile(path, "w") as archive, tempfile.TemporaryDirectory(dir=path.parent) as folder:
            for number, program in enumerate(self._programs, 1):
                file = Path(folder, f"program_{number}{program.config.optimize.artifact_suffix}")
                program.save(file)
                archive.write(file, file.name)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        recipes = {}
        for number, program in enumerate(self._programs, 1):
            subfolder = folder / self._subfolder(number)
            subfolder.mkdir(parents=True, exist_ok=True)
            recipes[program] = program.hand_over(subfolder, write)
        takes_module = any(recipe.takes_module for recipe in recipes.values())
        numpy_code = None
        if all(recipe.numpy_code for recipe in recipes.values()):
            numpy_code = self._code(lambda program: recipes[program].numpy_code or (), self._without_eager(), False)
        return Recipe(
            code=self._code(lambda program: recipes[program].code, self._routes, takes_module),
            numpy_code=numpy_code,
            **combined_needs(list(recipes.values())),
        )

    def _subfolder(self, number: int) -> str:
        if len(self._programs) == 1:
            return ""
        return f"program_{number}"

    def _without_eager(self) -> Routes:
        """Returns the routes for where there is no torch, with the calls of an eager one going to its neighbour."""
        routes = {size: destination for size, destination in self._routes.items() if destination}
        first, *others = routes
        return {0: routes[first], **{size: routes[size] for size in others}}

    def _code(self, code_of: Callable[[Program], Sequence[str]], routes: Routes, takes_module: bool) -> list[str]:
        """Returns the lines that load each program, and join them as `forward` does."""
        has_several = len(self._programs) > 1
        code = []
        if has_several:
            code.append("all_programs = folder")
            if takes_module:
                code.append("module = model")
        names: dict[Destination | None, str] = {None: "None"}
        for destination in self._destinations:
            pairs = []
            for shapes, program in destination.programs:
                number = self._programs.index(program) + 1
                if has_several:
                    code.append(f"folder = all_programs / {self._subfolder(number)!r}")
                    if takes_module:
                        code.append("model = module")
                code += [*code_of(program), f"program_{number} = (shapes.{shapes!r}, model)"]
                pairs.append(f"program_{number}")
            forward = f"routing.ByShape([{', '.join(pairs)}])"
            if destination.splitter:
                code.append(f"splitter = by_length.{destination.splitter!r}")
                forward = f"splitter.around({forward})"
            if len(routes) == 1:
                return [*code, f"model = {forward}"]
            names[destination] = f"route_{len(names)}"
            code.append(f"{names[destination]} = {forward}")
        by_size = ", ".join(f"{size}: {names[destination]}" for size, destination in routes.items())
        return [*code, f"model = routing.BySize({{{by_size}}})"]
