"""torch.export, compiled ahead of time by AOTInductor."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest.mock import patch

import torch
import torch._inductor
from torch import nn
from torch._inductor.async_compile import shutdown_compile_workers

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.capture import forget_lines
from bench_runner.backends.graph.program import GraphProgram, RuntimeClock, export_graph
from bench_runner.backends.graph.ranges import conditions_of, narrowed
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Program, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.workload import Workload
from bench_runner.core.archives import drop_members
from bench_runner.models.model import describe_weights
from bench_runner.portable.any_size import in_layout, is_channels_last
from bench_runner.portable.output_form import OutputForm
from bench_runner.status import Unsupported


class AotMode(Mode):
    """Exports the module's graph, and compiles it into a package of machine code."""

    hides_operators = True

    def build(self, module: nn.Module, workload: Workload) -> Program:
        notes = BuildNotes(self.config)
        export = export_graph(self, module, workload, notes)
        notes.facts |= {"runtime_version": str(torch.__version__), "provider": "AOTInductor"}
        # A measurement's later processes load what its first one compiled. Verification's may have other weights.
        name = name_for(export.name, torch._inductor.config.fallback_random)
        package = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{name}.pt2")
        package.parent.mkdir(parents=True, exist_ok=True)
        weight_bytes = describe_weights(module)["model_bytes"]
        # Loading unpacks into the temporary folder, and a worker ends without cleaning up.
        with patch.dict(os.environ, TMPDIR=str(package.parent)):
            if not package.exists():
                _compile(export, package)
            channels_last = None
            if not workload.shapes.is_fixed:
                channels_last = [is_channels_last(x) for x in export.inputs]
            program = AotProgram(self, package, export.form, notes, channels_last)
        if not workload.shapes.is_fixed:
            program.shapes = narrowed(export.shapes, json.loads(_conditions_file(package).read_text()))
            if program.shapes is None:
                raise Unsupported("AOTInductor compiled the model for one size, which none of the calls has.")
        program.unseen_bytes = weight_bytes
        return program

    def confirm(self, step: Callable[[], None]) -> None:
        shutdown_compile_workers()


class AotProgram(GraphProgram):
    """A loaded package. `form` turns its flat outputs into what the module returns."""

    def __init__(
        self, mode: Mode, package: Path, form: OutputForm, notes: BuildNotes, channels_last: Sequence[bool] | None
    ) -> None:
        """`channels_last` has each input's layout, if the package takes many shapes."""
        clock = RuntimeClock(mode.context.device)
        run = clock.timed(torch._inductor.aoti_load_package(str(package)))
        if channels_last is not None:
            run = in_layout(run, channels_last)
        super().__init__(mode.config, form.around(run), notes, clock)
        self._channels_last = channels_last
        self._package = package
        self._form = form

    def save(self, path: Path) -> None:
        shutil.copyfile(self._package, path)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        self.save(folder / "program.pt2")
        # The compiler notes where its sources and PyTorch's headers lay. torch 2.9 loads by the sources' names.
        folders = [self._package.parent, Path(torch.__file__).parents[1], sys.prefix, sys.base_prefix, Path.home()]
        drop_members(folder / "program.pt2", emptied=(".cpp",), blanked=map(str, folders))
        write(self._form, folder / "output.pt")
        code = [
            'model = torch._inductor.aoti_load_package(str(folder / "program.pt2"))',
            'model = storage.read(folder / "output.pt").around(model)',
        ]
        if self._channels_last is not None:
            code.append(f"model = any_size.in_layout(model, {self._channels_last})")
        return Recipe(code, exactly=["torch"], is_native=True)


def _conditions_file(package: Path) -> Path:
    return package.with_suffix(".json")


def _compile(export: CachedGraph, package: Path) -> None:
    """Writes the package, and what it requires of the dynamic axes. The compiler may add to what tracing assumed."""
    # Precompiled headers are kept outside the cache, where they would stay, and warm the next cold compile.
    options = {"aot_inductor.precompile_headers": False, "cpp_cache_precompile_headers": False}
    graph = export.program
    graph.example_inputs = (export.inputs, {})
    forget_lines(graph)
    unfinished = package.with_stem(f"{package.stem}-{os.getpid()}")
    torch._inductor.aoti_compile_and_package(graph, package_path=str(unfinished), inductor_configs=options)
    _conditions_file(package).write_text(json.dumps(conditions_of(graph, export.shapes)))
    unfinished.rename(package)
