"""TensorRT. Its networks are strongly typed, so they compute in the types of the exported graph."""

import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorrt

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.runtime.mode import Batches, RuntimeMode
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.in_tensorrt import TensorRtEngine, logger, made
from bench_runner.portable.parts import OnnxPart

_PRODUCT = re.compile("conv|correlation|gemm|matmul|matrix|mha|fusion", re.IGNORECASE)
_TYPES = {"int8": "int8", "bf16": "bf16|bfloat16", "fp16": "fp16|half"}  # as releases and back ends spell them


class TensorRtMode(RuntimeMode):
    start = TensorRtEngine

    def describe(self) -> Figures:
        return {"runtime_version": tensorrt.__version__, "provider": "TensorRT"}

    def options(self) -> dict[str, Any]:
        return {"device": str(self.context.device.torch_device)}

    def hand_over(self, folder: Path) -> Recipe:
        return replace(super().hand_over(folder), least=(), exactly=["tensorrt"], is_native=True)

    def as_loaded(self, part: OnnxPart) -> OnnxPart:
        """A measurement's first process builds the engine, and the others load it."""
        name = f"engine-{name_for(part.file, self.context.device.torch_device)}"
        if (entry := self.context.own.find(name)) and self.build_s is not None:
            self.build_s += entry.seconds
        plan = f"{part.file.stem}.plan"
        entry = self.context.own.get(name, lambda folder: self._build_engine(part, folder / plan))
        return replace(part, file=entry.folder / plan)

    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        """TensorRT has no quantizer of its own. It takes the scales from the file."""
        from bench_runner.backends.runtime import onnx_int8

        file = folder / part.file.name
        onnx_int8.quantize_static(part, file, float_layers, batches, self.context.own.folder, for_tensorrt=True)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        assert isinstance(run, TensorRtEngine)
        text = run.engine.create_engine_inspector().get_engine_information(tensorrt.LayerInformationFormat.JSON)

        def type_of(layer: dict[str, Any]) -> str:
            formats = " ".join(str(value) for one in layer["Inputs"] for key, value in one.items() if "Datatype" in key)
            found = (name for name, spelling in _TYPES.items() if re.search(spelling, formats, re.IGNORECASE))
            return next(found, "tf32" if self.allows_tf32 else "fp32")

        layers = json.loads(text)["Layers"]
        return Counter(type_of(one) for one in layers if _PRODUCT.search(f"{one['LayerType']} {one.get('TacticName')}"))

    def _build_engine(self, part: OnnxPart, plan: Path) -> None:
        builder = tensorrt.Builder(logger())
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, logger())
        if not parser.parse_from_file(str(part.file)):
            raise RuntimeError(" ".join(str(parser.get_error(place)) for place in range(parser.num_errors)))
        options = builder.create_builder_config()
        options.profiling_verbosity = tensorrt.ProfilingVerbosity.DETAILED  # which keeps each layer's types
        if not self.allows_tf32:
            options.clear_flag(tensorrt.BuilderFlag.TF32)
        plan.write_bytes(made(builder.build_serialized_network(network, options), "build an engine"))
