"""torch.export, compiled ahead of time by AOTInductor."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor
from torch import Tensor, nn
from torch._inductor.async_compile import shutdown_compile_workers

from bench_runner.models.model import describe_weights
from bench_runner.models.precision import with_autocast
from bench_runner.models.state import held_tensors, values_of
from bench_runner.modes.mode import Mode


class AotMode(Mode):
    hides_operators = True

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        # A measurement's later processes load what its first one compiled. Verification's may have other weights.
        sums = [
            float(values_of(x).sum().real) for x in held_tensors(module).values() if not (x.is_meta or x.is_quantized)
        ]
        key = repr(
            (sums, torch._inductor.config.fallback_random, self.unseen_bytes, [(x.shape, x.stride()) for x in inputs])
        )
        name = hashlib.sha256(key.encode()).hexdigest()[:12]
        self._package = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{name}.pt2")
        self._package.parent.mkdir(parents=True, exist_ok=True)

        def export(*example: Tensor) -> None:
            program = torch.export.export(module, example)
            # Precompiled headers are kept outside the cache, where they would stay, and warm the next cold compile.
            options = {"aot_inductor.precompile_headers": False, "cpp_cache_precompile_headers": False}
            torch._inductor.aoti_compile_and_package(program, package_path=str(self._package), inductor_configs=options)

        self.unseen_bytes += describe_weights(module)["model_bytes"]
        # Loading unpacks into the temporary folder, and a worker ends without cleaning up.
        with patch.dict(os.environ, TMPDIR=str(self._package.parent)):
            if not self._package.exists():
                with_autocast(export, self.config.precision, self.device_type, cache_enabled=False)(*inputs)
            program: Callable[..., Any] = torch._inductor.aoti_load_package(str(self._package))
        return program

    def confirm(self, step: Callable[[], None]) -> None:
        shutdown_compile_workers()

    def save(self, path: Path) -> None:
        shutil.copyfile(self._package, path)
