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
    """Returns the one logger, since TensorRT keeps its first for the whole process."""
    return Logger()


class TensorRtEngine:
    """A loaded engine. A call runs it on a stream of its own, in order with torch's work."""

    def __init__(self, part: OnnxPart, device: str) -> None:
        self._runtime = tensorrt.Runtime(logger())  # It must outlive its engines.
        self.engine = checked(self._runtime.deserialize_cuda_engine(part.file.read_bytes()), "load its engine")
        self._context = checked(self.engine.create_execution_context(), "allocate its activations")
        self._part = part
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream(self._device)  # On the default one, TensorRT waits for the whole device.

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        results = self._part.new_outputs(self._device)
        torch_stream = torch.cuda.current_stream(self._device)
        aligned = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in inputs]
        for name, x in zip((*self._part.inputs, *self._part.outputs), (*aligned, *results), strict=True):
            checked(self._context.set_tensor_address(name, x.data_ptr()), f"take the tensor {name}")
        self._stream.wait_stream(torch_stream)
        checked(self._context.execute_async_v3(self._stream.cuda_stream), "run its engine")
        torch_stream.wait_stream(self._stream)
        return results


def checked(result: Any, action: str) -> Any:
    """Returns the result of a call to TensorRT, or raises with the errors that the call logged."""
    errors = " ".join(logger().errors)
    logger().errors = []
    if result is None or result is False:
        kind = MemoryError if _NO_MEMORY.search(errors) else RuntimeError
        raise kind(f"TensorRT could not {action}. {errors}")
    return result
