"""Runs a part in TensorRT. The part's file is an engine."""

import re
import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import tensorrt
import torch
from torch import Tensor

from bench_runner.portable.parts import OnnxPart
from bench_runner.portable.pool import Pool
from bench_runner.status import Unsupported

_ALIGNMENT = 256  # bytes, which a tensor of its own has, and a slice may not
_MOST_CONTEXTS = 4  # of one profile. Each holds its own activations.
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
    """A loaded engine. Each call gets a context and a stream that no other is using, in order with torch's work."""

    def __init__(self, part: OnnxPart, device: str) -> None:
        self._runtime = tensorrt.Runtime(logger())  # It must outlive its engines.
        self.engine = checked(self._runtime.deserialize_cuda_engine(part.file.read_bytes()), "load its engine")
        self._part = part
        self._device = torch.device(device)
        self._dynamic_inputs = [name for name in part.inputs if -1 in tuple(self.engine.get_tensor_shape(name))]
        self._profiles = []
        for index in range(self.engine.num_optimization_profiles):
            limits = {name: self.engine.get_tensor_profile_shape(name, index) for name in self._dynamic_inputs}
            # A context for each profile, since a change of profile takes longer than a call.
            new_context = partial(_new_context, self.engine, index, self._device)
            self._profiles.append((limits, Pool(new_context, most=_MOST_CONTEXTS, ready=[new_context()])))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        aligned = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in inputs]
        given = dict(zip(self._part.inputs, aligned, strict=True))
        torch_stream = torch.cuda.current_stream(self._device)
        with self._contexts_for(given).lent() as (context, stream):
            for name in self._dynamic_inputs:
                checked(context.set_input_shape(name, tuple(given[name].shape)), f"take the shape of {name}")
            results = {
                name: torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device=self._device)
                for name, (_, dtype) in self._part.outputs.items()
            }
            for name, x in (given | results).items():
                checked(context.set_tensor_address(name, x.data_ptr()), f"take the tensor {name}")
            stream.wait_stream(torch_stream)
            checked(context.execute_async_v3(stream.cuda_stream), "run its engine")
            torch_stream.wait_stream(stream)
        return list(results.values())

    def _contexts_for(self, given: dict[str, Tensor]) -> Pool[tuple[Any, torch.cuda.Stream]]:
        """Returns the contexts of the first profile that holds these inputs."""
        for limits, contexts in self._profiles:
            if all(_lies_between(given[name].shape, least, most) for name, (least, _, most) in limits.items()):
                return contexts
        raise Unsupported(f"The engine has no profile for inputs of {[list(x.shape) for x in given.values()]}.")


def _lies_between(shape: Sequence[int], least: Sequence[int], most: Sequence[int]) -> bool:
    return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))


def _new_context(engine: Any, profile: int, device: torch.device) -> tuple[Any, torch.cuda.Stream]:
    stream = torch.cuda.Stream(device)  # On the default one, TensorRT waits for the whole device.
    for_its_profile = tensorrt.ExecutionContextAllocationStrategy.ON_PROFILE_CHANGE  # and not for the largest
    context = checked(engine.create_execution_context(for_its_profile), "allocate its activations")
    if profile:
        checked(context.set_optimization_profile_async(profile, stream.cuda_stream), "allocate its activations")
    return context, stream


def checked(result: Any, action: str) -> Any:
    """Returns the result of a call to TensorRT, or raises with the errors that the call logged."""
    errors = " ".join(logger().errors)
    logger().errors = []
    if result is None or result is False:
        kind = MemoryError if _NO_MEMORY.search(errors) else RuntimeError
        raise kind(f"TensorRT could not {action}. {errors}")
    return result
