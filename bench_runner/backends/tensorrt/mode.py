"""TensorRT. Its networks are strongly typed, so they compute in the types of the exported graph."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorrt

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.runtime.mode import RuntimeMode
from bench_runner.backends.runtime.runtime import Batches, Runtime
from bench_runner.backends.tensorrt.in_tensorrt import TensorRtEngine, checked, logger
from bench_runner.backends.tensorrt.profiles import profiles_for
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnnxPart

_PRODUCT = re.compile("conv|correlation|gemm|matmul|matrix|mha|fusion", re.IGNORECASE)
_TYPES = {"int8": "int8", "bf16": "bf16|bfloat16", "fp16": "fp16|half"}  # as releases and back ends spell them


class TensorRt(Runtime):
    runner = TensorRtEngine

    def describe(self) -> Figures:
        return {"runtime_version": tensorrt.__version__, "provider": "TensorRT"}

    def options(self) -> dict[str, Any]:
        return {"device": str(self.context.device.torch_device)}

    def recipe(self) -> Recipe:
        return replace(super().recipe(), least=(), exactly=["tensorrt"], is_native=True)

    def as_loaded(self, part: OnnxPart) -> OnnxPart:
        """Returns the part as an engine. A measurement's first process builds that, and the others load it."""
        cache = self.context.measurement_cache
        name = f"engine-{name_for(part.file, self.context.device.torch_device, self.shapes, self.call_shapes)}"
        plan = f"{part.file.stem}.plan"
        entry = cache.find(name)
        if entry:
            self.build_s += entry.seconds
        else:
            entry = cache.get(name, lambda folder: self._build_engine(part, folder / plan))
        return replace(part, file=entry.folder / plan)

    def quantize(self, part: OnnxPart, folder: Path, choice: FloatLayers, batches: Batches) -> Path:
        # TensorRT has no quantizer of its own. It takes the scales from the file.
        from bench_runner.backends.runtime import onnx_int8

        file = folder / part.file.name
        ranges_folder = self.context.measurement_cache.folder
        onnx_int8.quantize_static(part, file, choice.float_layers, batches, ranges_folder, for_tensorrt=True)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        assert isinstance(run, TensorRtEngine)
        text = run.engine.create_engine_inspector().get_engine_information(tensorrt.LayerInformationFormat.JSON)

        def type_of(layer: dict[str, Any]) -> str:
            formats = [str(value) for tensor in layer["Inputs"] for key, value in tensor.items() if "Datatype" in key]
            for name, spelling in _TYPES.items():
                if re.search(spelling, " ".join(formats), re.IGNORECASE):
                    return name
            if self.allows_tf32:
                return "tf32"
            return "fp32"

        def is_product(layer: dict[str, Any]) -> bool:
            return bool(_PRODUCT.search(f"{layer['LayerType']} {layer.get('TacticName')}"))

        return Counter(type_of(layer) for layer in json.loads(text)["Layers"] if is_product(layer))

    def _build_engine(self, part: OnnxPart, plan: Path) -> None:
        builder = tensorrt.Builder(logger())
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, logger())
        if not parser.parse_from_file(str(part.file)):
            raise RuntimeError(" ".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
        options = builder.create_builder_config()
        options.profiling_verbosity = tensorrt.ProfilingVerbosity.DETAILED  # which keeps each layer's types
        self._add_profiles(part, builder, options)
        if not self.allows_tf32:
            options.clear_flag(tensorrt.BuilderFlag.TF32)
        plan.write_bytes(checked(builder.build_serialized_network(network, options), "build an engine"))

    def _add_profiles(self, part: OnnxPart, builder: Any, options: Any) -> None:
        shapes = {name: shape for name, (shape, _) in part.inputs.items() if str in map(type, shape)}
        if not shapes:
            return
        for profile in profiles_for(self.shapes, self.call_shapes):
            added = builder.create_optimization_profile()
            for name, shape in shapes.items():
                added.set_shape(name, *profile.limits_of(shape))
            options.add_optimization_profile(added)


class TensorRtMode(RuntimeMode):
    runtime = TensorRt
