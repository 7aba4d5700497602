"""torch.export, compiled ahead of time by AOTInductor."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch
import torch._inductor
from torch import Tensor, nn
from torch._inductor.async_compile import shutdown_compile_workers

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.graph.capture import forget_lines
from bench_runner.backends.graph.program import GraphProgram, RuntimeClock, export_graph
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Program, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.workload import Workload
from bench_runner.core.archives import drop_members
from bench_runner.models.model import describe_weights
from bench_runner.portable.output_form import OutputForm


class AotMode(Mode):
    """Exports the module's graph, and compiles it into a package of machine code."""

    hides_operators = True

    def build(self, module: nn.Module, workload: Workload) -> Program:
        inputs = workload.example.tensors
        notes = BuildNotes(self.config)
        export = export_graph(self, module, inputs, notes)
        notes.facts |= {"runtime_version": str(torch.__version__), "provider": "AOTInductor"}
        # A measurement's later processes load what its first one compiled. Verification's may have other weights.
        name = name_for(export.name, torch._inductor.config.fallback_random)
        package = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{name}.pt2")
        package.parent.mkdir(parents=True, exist_ok=True)
        weight_bytes = describe_weights(module)["model_bytes"]
        # Loading unpacks into the temporary folder, and a worker ends without cleaning up.
        with patch.dict(os.environ, TMPDIR=str(package.parent)):
            if not package.exists():
                _compile(export.program, inputs, package)
            program = AotProgram(self, package, export.form, notes)
        program.unseen_bytes = weight_bytes
        return program

    def confirm(self, step: Callable[[], None]) -> None:
        shutdown_compile_workers()


class AotProgram(GraphProgram):
    """A loaded package. `form` turns its flat outputs into what the module returns."""

    def __init__(self, mode: Mode, package: Path, form: OutputForm, notes: BuildNotes) -> None:
        clock = RuntimeClock(mode.context.device)
        run = clock.timed(torch._inductor.aoti_load_package(str(package)))
        super().__init__(mode.config, form.around(run), notes, clock)
        self._package = package
        self._form = form

    def save(self, path: Path) -> None:
        shutil.copyfile(self._package, path)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        self.save(folder / "program.pt2")
        # The compiler notes where its sources and PyTorch's headers lay.
        folders = [self._package.parent, Path(torch.__file__).parents[1], sys.prefix, sys.base_prefix, Path.home()]
        drop_members(folder / "program.pt2", ".cpp", blanked=map(str, folders))
        write(self._form, folder / "output.pt")
        code = [
            'model = torch._inductor.aoti_load_package(str(folder / "program.pt2"))',
            'model = storage.read(folder / "output.pt").around(model)',
        ]
        return Recipe(code, exactly=["torch"], is_native=True)


def _compile(graph: torch.export.ExportedProgram, inputs: tuple[Tensor, ...], package: Path) -> None:
    # Precompiled headers are kept outside the cache, where they would stay, and warm the next cold compile.
    options = {"aot_inductor.precompile_headers": False, "cpp_cache_precompile_headers": False}
    graph.example_inputs = (inputs, {})
    forget_lines(graph)
    torch._inductor.aoti_compile_and_package(graph, package_path=str(package), inductor_configs=options)
