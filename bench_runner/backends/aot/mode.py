"""torch.export, compiled ahead of time by AOTInductor."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor
from torch import Tensor, nn
from torch._inductor.async_compile import shutdown_compile_workers

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.graph.capture import forget_lines
from bench_runner.backends.graph.mode import ExportedMode
from bench_runner.backends.recipe import Recipe
from bench_runner.core.archives import drop_members
from bench_runner.models.model import describe_weights


class AotMode(ExportedMode):
    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        export = self.export(module, inputs)
        self.note_export(export.graph)
        self.facts |= {"runtime_version": str(torch.__version__), "provider": "AOTInductor"}
        # A measurement's later processes load what its first one compiled. Verification's may have other weights.
        name = name_for(export.name, torch._inductor.config.fallback_random)
        self._package = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{name}.pt2")
        self._package.parent.mkdir(parents=True, exist_ok=True)
        self.unseen_bytes += describe_weights(module)["model_bytes"]
        # Loading unpacks into the temporary folder, and a worker ends without cleaning up.
        with patch.dict(os.environ, TMPDIR=str(self._package.parent)):
            if not self._package.exists():
                self._compile(export.program, inputs)
            program = self.timed(torch._inductor.aoti_load_package(str(self._package)))
        self._form = export.form
        return export.form.around(program)

    def _compile(self, program: torch.export.ExportedProgram, inputs: tuple[Tensor, ...]) -> None:
        # Precompiled headers are kept outside the cache, where they would stay, and warm the next cold compile.
        options = {"aot_inductor.precompile_headers": False, "cpp_cache_precompile_headers": False}
        program.example_inputs = (inputs, {})
        forget_lines(program)
        torch._inductor.aoti_compile_and_package(program, package_path=str(self._package), inductor_configs=options)

    def confirm(self, step: Callable[[], None]) -> None:
        shutdown_compile_workers()

    def save(self, path: Path) -> None:
        shutil.copyfile(self._package, path)

    def hand_over(self, folder: Path) -> Recipe:
        self.save(folder / "program.pt2")
        # The compiler notes where its sources and PyTorch's headers lay.
        folders = [self._package.parent, Path(torch.__file__).parents[1], sys.prefix, sys.base_prefix, Path.home()]
        drop_members(folder / "program.pt2", ".cpp", blanked=map(str, folders))
        self.write(self._form, folder / "output.pt")
        code = [
            'model = torch._inductor.aoti_load_package(str(folder / "program.pt2"))',
            'model = storage.read(folder / "output.pt").around(model)',
        ]
        return Recipe(code, exactly=["torch"], is_native=True)
