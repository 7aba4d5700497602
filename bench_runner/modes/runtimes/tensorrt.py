"""TensorRT. Its networks are strongly typed, so they compute in the types of the exported graph."""

import json
import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import tensorrt
import torch
from torch import Tensor

from bench_runner.exporting.glue import RunPart
from bench_runner.exporting.onnx_files import OnnxPart
from bench_runner.exporting.shelf import name_for
from bench_runner.modes.runtimes.runtime import Batches, RuntimeMode, new_outputs
from bench_runner.specs.columns import ByColumn

_PRODUCT = re.compile("conv|correlation|gemm|matmul|matrix|mha|fusion", re.IGNORECASE)
_TYPES = {"int8": "int8", "bf16": "bf16|bfloat16", "fp16": "fp16|half"}  # as releases and back ends spell them


@cache
def _logger() -> Any:
    """TensorRT keeps the first one for the whole process."""
    return tensorrt.Logger(tensorrt.Logger.WARNING)


class _Engine:
    def __init__(self, plan: Path, part: OnnxPart, device: torch.device) -> None:
        self._runtime = tensorrt.Runtime(_logger())  # It must outlive its engines.
        self.engine = _made(self._runtime.deserialize_cuda_engine(plan.read_bytes()), "load its engine")
        self._context = _made(self.engine.create_execution_context(), "allocate its activations")
        self._part, self._device = part, device
        self._stream = torch.cuda.Stream(device)  # On the default one, TensorRT waits for the whole device.

    def __call__(self, *given: Tensor) -> list[Tensor]:
        results, own = new_outputs(self._part, self._device), torch.cuda.current_stream(self._device)
        for name, x in zip((*self._part.inputs, *self._part.outputs), (*given, *results), strict=True):
            self._context.set_tensor_address(name, x.data_ptr())
        self._stream.wait_stream(own)
        _made(self._context.execute_async_v3(self._stream.cuda_stream), "run its engine")
        own.wait_stream(self._stream)
        return results


class TensorRtMode(RuntimeMode):
    def describe(self) -> ByColumn:
        return {"runtime_version": tensorrt.__version__, "provider": "TensorRT"}

    def load(self, part: OnnxPart) -> RunPart:
        """A measurement's first process builds the engine, and the others load it."""
        name = f"engine-{name_for(part.file, self.context.device.torch_device)}"
        if (entry := self.context.own.find(name)) and self.build_s is not None:
            self.build_s += entry.seconds
        entry = self.context.own.get(name, lambda folder: self._build_engine(part, folder / "engine.plan"))
        return _Engine(entry.folder / "engine.plan", part, self.context.device.torch_device)

    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        """TensorRT has no quantizer of its own. It takes the scales from the file."""
        from bench_runner.exporting import onnx_int8

        file = folder / part.file.name
        onnx_int8.quantize_static(part, file, float_layers, batches, self.context.own.folder, for_tensorrt=True)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        assert isinstance(run, _Engine)
        text = run.engine.create_engine_inspector().get_engine_information(tensorrt.LayerInformationFormat.JSON)

        def type_of(layer: dict[str, Any]) -> str:
            formats = " ".join(str(value) for one in layer["Inputs"] for key, value in one.items() if "Datatype" in key)
            found = (name for name, spelling in _TYPES.items() if re.search(spelling, formats, re.IGNORECASE))
            return next(found, "tf32" if self.allows_tf32 else "fp32")

        layers = json.loads(text)["Layers"]
        return Counter(type_of(one) for one in layers if _PRODUCT.search(f"{one['LayerType']} {one.get('TacticName')}"))

    def _build_engine(self, part: OnnxPart, plan: Path) -> None:
        builder = tensorrt.Builder(_logger())
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, _logger())
        if not parser.parse_from_file(str(part.file)):
            raise RuntimeError(" ".join(str(parser.get_error(place)) for place in range(parser.num_errors)))
        options = builder.create_builder_config()
        options.profiling_verbosity = tensorrt.ProfilingVerbosity.DETAILED  # which keeps each layer's types
        if not self.allows_tf32:
            options.clear_flag(tensorrt.BuilderFlag.TF32)
        plan.write_bytes(_made(builder.build_serialized_network(network, options), "build an engine"))


def _made(result: Any, what: str) -> Any:
    """TensorRT logs its errors, and returns None or False."""
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {what}. The log says why.")
    return result
