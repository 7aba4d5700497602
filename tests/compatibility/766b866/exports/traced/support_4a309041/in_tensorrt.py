"""Runs a part in TensorRT. The part's file is an engine."""

from functools import cache
from typing import Any

import tensorrt
import torch
from torch import Tensor

from .parts import OnnxPart


@cache
def logger() -> Any:
    """TensorRT keeps the first one for the whole process."""
    return tensorrt.Logger(tensorrt.Logger.WARNING)


class TensorRtEngine:
    def __init__(self, part: OnnxPart, device: str) -> None:
        self._runtime = tensorrt.Runtime(logger())  # It must outlive its engines.
        self.engine = made(self._runtime.deserialize_cuda_engine(part.file.read_bytes()), "load its engine")
        self._context = made(self.engine.create_execution_context(), "allocate its activations")
        self._part, self._device = part, torch.device(device)
        self._stream = torch.cuda.Stream(self._device)  # On the default one, TensorRT waits for the whole device.

    def __call__(self, *given: Tensor) -> list[Tensor]:
        results, own = self._part.new_outputs(self._device), torch.cuda.current_stream(self._device)
        for name, x in zip((*self._part.inputs, *self._part.outputs), (*given, *results), strict=True):
            self._context.set_tensor_address(name, x.data_ptr())
        self._stream.wait_stream(own)
        made(self._context.execute_async_v3(self._stream.cuda_stream), "run its engine")
        own.wait_stream(self._stream)
        return results


def made(result: Any, what: str) -> Any:
    """TensorRT logs its errors, and returns None or False."""
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {what}. The log says why.")
    return result
