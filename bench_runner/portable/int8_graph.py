"""A graph that torchao has quantized. It only simulates int8, until Inductor fuses its operators."""

import importlib
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.portable.output_form import OutputForm


class Int8Graph(nn.Module):
    file: Path  # that it was loaded from

    def __init__(self, graph: nn.Module, form: OutputForm) -> None:
        super().__init__()
        self.graph = graph
        self._form = form
        self.training = False

    def forward(self, *inputs: Tensor) -> Any:
        return self._form.around(self.graph)(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self.file.read_bytes(), self._form)


def _loaded(program: bytes, form: OutputForm) -> Int8Graph:
    importlib.import_module("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")  # which adds the fusions
    return Int8Graph(torch.export.load(io.BytesIO(program)).module(), form)
