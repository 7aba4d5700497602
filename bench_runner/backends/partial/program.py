"""The program of a model in parts: its own Python code, around a program for each part."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Program, Writer
from bench_runner.backends.recipe import Recipe, combined_needs
from bench_runner.models.module_marks import without_wrappers
from bench_runner.models.precision import DTYPES, with_autocast
from bench_runner.portable.fast_parts import InParts, PartCall

_MOST_NAMED = 4


class PartialProgram(Program):
    """It takes any input that the module does. It holds the module's weights, beside each part's copy of its own."""

    def __init__(
        self, mode: Mode, module: nn.Module, parts: Sequence[tuple[PartCall, Program]], share: float, obstacle: str
    ) -> None:
        """`share` of the model's arithmetic lies in the parts. `obstacle` says why the model was not taken whole."""
        self._precision = mode.spec.precision_in_torch(mode.config.precision)
        self._device_type = mode.device_type
        forward = InParts(module, [(call, program.forward) for call, program in parts])
        super().__init__(mode.config, with_autocast(forward, self._precision, self._device_type))
        self._parts = parts
        programs = [program for _, program in parts]
        self.unseen_bytes = sum(program.unseen_bytes for program in programs)
        builds_s = [program.build_s for program in programs if program.build_s is not None]
        if len(builds_s) == len(programs):
            self.build_s = sum(builds_s)

        users_names = {layer: name for name, layer in (without_wrappers(module) or module).named_modules()}
        self._names = [users_names[module.get_submodule(call.path)] for call, _ in parts]
        names = list(dict.fromkeys(self._names))
        self.notes.facts["fast_parts"] = names
        if any("torch_operators" in program.notes.facts for program in programs):
            in_torch = [program.notes.facts.get("torch_operators") or {} for program in programs]
            self.notes.facts["torch_operators"] = {name: line for of in in_torch for name, line in of.items()} or None
        listed = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += f" and {len(names) - _MOST_NAMED} more"
        self.notes.warnings.append(
            f"optimize={mode.spec.mode} cannot take the model whole. {obstacle} It takes {listed}, "
            f"with about {min(share, 1):.0%} of the arithmetic in torch's operators. The rest runs in eager PyTorch."
        )

    def all_notes(self) -> list[BuildNotes]:
        return [*(notes for _, program in self._parts for notes in program.all_notes()), *super().all_notes()]

    def counters(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for _, program in self._parts:
            totals.update(program.counters())
        return dict(totals)

    def save(self, path: Path) -> None:
        """Writes an archive with each part's file, which is named after its module."""
        with zipfile.ZipFile(path, "w") as archive, tempfile.TemporaryDirectory(dir=path.parent) as folder:
            for number, (name, (_, program)) in enumerate(zip(self._names, self._parts, strict=True), 1):
                file = Path(folder, f"{number}{self.config.optimize.artifact_suffix}")
                program.save(file)
                archive.write(file, f"{name}-{file.name}")

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        code = ["whole_module = model", "all_parts = folder", "part_programs = []"]
        recipes = []
        for number, (call, program) in enumerate(self._parts, 1):
            subfolder = folder / f"part_{number}"
            subfolder.mkdir(parents=True)
            recipes.append(program.hand_over(subfolder, write))
            write(call, subfolder / "call.pt")
            code.append(f"folder = all_parts / {subfolder.name!r}")
            code += recipes[-1].code
            code.append('part_programs.append((storage.read(folder / "call.pt"), model))')
        code += ["folder = all_parts", "model = fast_parts.InParts(whole_module, part_programs)"]
        autocast = self._precision.autocast
        if autocast:
            code.append(f"model = precision.in_autocast(model, {self._device_type!r}, {DTYPES[autocast]})")
        recipe = Recipe(code, **combined_needs(recipes))
        return replace(recipe, takes_module=True, computes_in_torch=True, runs_side_by_side=False)
