"""ONNX Runtime, on its CPU or CUDA provider."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.onnxruntime.attention import with_fused_attention
from bench_runner.backends.onnxruntime.dynamic_int8 import quantize_dynamic
from bench_runner.backends.onnxruntime.in_onnxruntime import OrtSession
from bench_runner.backends.onnxruntime.in_onnxruntime_cuda import OrtCudaSession
from bench_runner.backends.runtime.mode import RuntimeMode
from bench_runner.backends.runtime.runtime import Batches, Runtime
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnnxPart
from bench_runner.status import Unsupported

_TYPES = {"FLOAT": "fp32", "DOUBLE": "fp64", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
_PRODUCT = re.compile("Conv|MatMul|Gemm|Attention|LSTM|GRU|RNN|Einsum")
_IN_INT8 = re.compile("^Q|Integer|DynamicQuantize")


class OnnxRuntime(Runtime):
    @property
    def runner(self) -> Callable[..., Any]:
        if self.takes_arrays:
            return OrtSession
        return OrtCudaSession

    @property
    def offers_row_scales(self) -> bool:
        return self.config.precision.quantize == "int8_dynamic"

    def describe(self) -> Figures:
        provider = f"{self.context.device.torch_device.type.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise Unsupported(
                "This ONNX Runtime has no CUDA provider. In the bench-runner checkout, run: "
                "pip uninstall onnxruntime && pip install '.[onnxruntime-gpu]'"
            )
        return {"runtime_version": onnxruntime.__version__, "provider": provider}

    def options(self) -> dict[str, Any]:
        device = self.context.device.torch_device
        if self.takes_arrays:
            return {
                "is_int8": self.config.precision.quantize == "int8",
                "has_torch_between": self.has_torch_between,
                "has_fixed_shapes": self.shapes.is_fixed,
            }
        provider_options = {
            "device_id": device.index,
            "use_tf32": int(self.allows_tf32),
            "cudnn_conv_algo_search": "EXHAUSTIVE" if self.config.cudnn_benchmark else "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",  # Or it would hold up to twice what it needs.
        }
        return {
            "device": str(device),
            "has_torch_between": self.has_torch_between,
            "provider_options": provider_options,
        }

    def as_loaded(self, part: OnnxPart) -> OnnxPart:
        if not self.takes_arrays:
            return part
        return replace(part, file=with_fused_attention(part.file))

    def quantize(self, part: OnnxPart, folder: Path, choice: FloatLayers, batches: Batches) -> Path:
        file = folder / part.file.name
        if self.config.precision.quantize == "int8":
            from bench_runner.backends.runtime import onnx_int8

            onnx_int8.quantize_static(part, file, choice.float_layers, batches, self.context.measurement_cache.folder)
        else:
            quantize_dynamic(part, file, choice.float_layers, choice.has_row_scales)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        graph = self._optimized_graph(part)
        elements = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
        elements |= {weight.name: weight.data_type for weight in graph.initializer}

        def type_of(node: onnx.NodeProto) -> str:
            if _IN_INT8.search(node.op_type):
                return "int8"
            weight_then_input = node.input[1::-1]
            element = next((elements[name] for name in weight_then_input if name in elements), onnx.TensorProto.FLOAT)
            name = onnx.TensorProto.DataType.Name(element)
            if name == "FLOAT" and self.allows_tf32:
                return "tf32"
            return _TYPES.get(name, name.lower())

        return Counter(type_of(node) for node in graph.node if _PRODUCT.search(node.op_type))

    def _optimized_graph(self, part: OnnxPart) -> onnx.GraphProto:
        """Returns the graph as a session runs it, after its fusions. Only a new session can write that out."""
        options = onnxruntime.SessionOptions()
        with tempfile.TemporaryDirectory(dir=self.context.measurement_cache.folder) as folder:
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            options.log_severity_level = 3  # It would warn that the file suits only this machine.
            self.start(self.as_loaded(part), options=options)
            return onnx.load(options.optimized_model_filepath, load_external_data=False).graph


class OnnxRuntimeMode(RuntimeMode):
    runtime = OnnxRuntime
