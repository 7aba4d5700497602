"""Runs a part in TensorRT. The part's file is an engine."""

import re
import sys
from functools import cache
from typing import Any

import tensorrt
import torch
from torch import Tensor

from bench_runner.portable.parts import OnnxPart

_ALIGNMENT = 256  # bytes, which a tensor of its own has, and a slice may not
_NO_MEMORY = re.compile("out ?of ?memory|insufficient memory|could not be allocated", re.IGNORECASE)


class Logger(tensorrt.ILogger):  # type: ignore[misc]
    """Keeps the errors, since TensorRT's calls return only None or False."""

    def __init__(self) -> None:
        tensorrt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(tensorrt.ILogger.Severity.ERROR):
            self.errors.append(message)
        if int(severity) <= int(tensorrt.ILogger.Severity.WARNING):
            print(f"TensorRT: {message}", file=sys.stderr)


@cache
def logger() -> Logger:
    """TensorRT keeps the first one for the whole process."""
    return Logger()


class TensorRtEngine:
    def __init__(self, part: OnnxPart, device: str) -> None:
        self._runtime = tensorrt.Runtime(logger())  # It must outlive its engines.
        self.engine = made(self._runtime.deserialize_cuda_engine(part.file.read_bytes()), "load its engine")
        self._context = made(self.engine.create_execution_context(), "allocate its activations")
        self._part, self._device = part, torch.device(device)
        self._stream = torch.cuda.Stream(self._device)  # On the default one, TensorRT waits for the whole device.

    def __call__(self, *given: Tensor) -> list[Tensor]:
        results, own = self._part.new_outputs(self._device), torch.cuda.current_stream(self._device)
        aligned = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in given]
        for name, x in zip((*self._part.inputs, *self._part.outputs), (*aligned, *results), strict=True):
            made(self._context.set_tensor_address(name, x.data_ptr()), f"take the tensor {name}")
        self._stream.wait_stream(own)
        made(self._context.execute_async_v3(self._stream.cuda_stream), "run its engine")
        own.wait_stream(self._stream)
        return results


def made(result: Any, what: str) -> Any:
    errors, logger().errors = " ".join(logger().errors), []
    if result is None or result is False:
        kind = MemoryError if _NO_MEMORY.search(errors) else RuntimeError
        raise kind(f"TensorRT could not {what}. {errors}")
    return result
