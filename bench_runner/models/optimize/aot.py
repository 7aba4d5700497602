"""torch.export, compiled ahead of time by AOTInductor."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn

from bench_runner.models.model import describe_weights
from bench_runner.models.optimize import eager
from bench_runner.models.precision import with_autocast
from bench_runner.status import Unsupported


class Mode(eager.Mode):
    settling_steps = 2
    artifact_suffix = ".pt2"

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        if module.training:
            raise Unsupported("AOTInductor compiles for inference only.")
        # A measurement's later processes load what its first one compiled. The bytes so far tell a bag's members apart.
        key = repr((self.unseen_bytes, [(x.shape, x.stride()) for x in inputs]))
        name = hashlib.sha256(key.encode()).hexdigest()[:12]
        self._package = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{name}.pt2")
        if not self._package.exists():
            self._package.parent.mkdir(parents=True, exist_ok=True)

            def export(*example: Tensor) -> None:
                program = torch.export.export(module, example)
                torch._inductor.aoti_compile_and_package(program, package_path=str(self._package))

            with_autocast(export, self.config.precision, self.device_type, cache_enabled=False)(*inputs)
        self.unseen_bytes += describe_weights(module)["model_bytes"]
        return torch._inductor.aoti_load_package(str(self._package))

    def save(self, path: Path) -> None:
        shutil.copyfile(self._package, path)
