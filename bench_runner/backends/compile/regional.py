"""torch.compile on a model's repeated blocks only. Blocks that are alike share their compiled code."""

from collections import Counter

import torch
from torch import nn

from bench_runner.backends.compile.mode import CompileMode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Forward
from bench_runner.portable.compiling import compile_blocks, repeated_blocks, with_compiled_blocks
from bench_runner.status import Unsupported


class RegionalMode(CompileMode):
    changes_module = True

    def compile(self, module: nn.Module, notes: BuildNotes, for_range: bool) -> Forward:
        blocks = repeated_blocks(module)
        if not blocks:
            raise Unsupported("The model has no repeated blocks: no two of its parts are alike. Use optimize=compile.")
        # Blocks of one class but of other sizes each count as a recompile of that class's code.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * len(blocks))
        notes.compiled_blocks = Counter(type(block).__name__ for block in blocks)
        if for_range:
            return with_compiled_blocks(module, self.spec.compile_mode)
        compile_blocks(module, self.spec.compile_mode)
        return module

    def compile_code(self, for_range: bool) -> str:
        if for_range:
            return f"model = compiling.with_compiled_blocks(model, mode={self.spec.compile_mode!r})"
        return f"compiling.compile_blocks(model, mode={self.spec.compile_mode!r})"
