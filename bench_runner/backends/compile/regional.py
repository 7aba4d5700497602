"""torch.compile on a model's repeated blocks only. Blocks that are alike share their compiled code."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bench_runner.backends.compile.mode import CompileMode
from bench_runner.portable.compiling import compile_blocks
from bench_runner.status import Unsupported


class RegionalMode(CompileMode):
    changes_module = True

    def compile(self, module: nn.Module, mode: str | None) -> Callable[..., Any]:
        if not (blocks := compile_blocks(module, mode)):
            raise Unsupported("The model has no repeated blocks: no two of its parts are alike. Use optimize=compile.")
        # Blocks of one class but of other sizes each count as a recompile of that class's code.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * len(blocks))
        compiled = self.facts.get("compiled_blocks")
        self.facts["compiled_blocks"] = dict(Counter(compiled) + Counter(type(block).__name__ for block in blocks))
        return module

    def compile_code(self, mode: str | None) -> str:
        return f"compiling.compile_blocks(model, mode={mode!r})"
