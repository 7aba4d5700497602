"""ONNX Runtime, on its CPU or CUDA provider."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from bench_runner.backends.runtime.mode import Batches, RuntimeMode
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.in_onnxruntime import OrtSession
from bench_runner.portable.parts import OnnxPart
from bench_runner.status import Unsupported

_TYPES = {"FLOAT": "fp32", "DOUBLE": "fp64", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
_PRODUCT = re.compile("Conv|MatMul|Gemm|Attention|LSTM|GRU|RNN|Einsum")
_IN_INT8 = re.compile("^Q|Integer|DynamicQuantize")


class OnnxRuntimeMode(RuntimeMode):
    start = OrtSession

    @property
    def _provider(self) -> str:
        return f"{self.device_type.upper()}ExecutionProvider"

    def describe(self) -> Figures:
        if self._provider not in onnxruntime.get_available_providers():
            raise Unsupported(
                "This ONNX Runtime has no CUDA provider. In the bench-runner checkout, run: "
                "pip uninstall onnxruntime && pip install '.[onnxruntime-gpu]'"
            )
        return {"runtime_version": onnxruntime.__version__, "provider": self._provider}

    def options(self) -> dict[str, Any]:
        device = self.context.device.torch_device
        on_cuda = {
            "device_id": device.index,
            "use_tf32": int(self.allows_tf32),
            "cudnn_conv_algo_search": "EXHAUSTIVE" if self.config.cudnn_benchmark else "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",  # Or it would hold up to twice what it needs.
        }
        is_int8 = self.config.precision.quantize == "int8"
        options = {"device": str(device), "is_int8": is_int8, "has_torch_between": self.has_torch_between}
        return options | ({"cuda": on_cuda} if self.device_type == "cuda" else {})

    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        from bench_runner.backends.runtime import onnx_int8

        file = folder / part.file.name
        if self.config.precision.quantize == "int8":
            onnx_int8.quantize_static(part, file, float_layers, batches, self.context.own.folder)
        else:
            onnx_int8.quantize_dynamic(part, file, float_layers)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        options = onnxruntime.SessionOptions()
        with tempfile.TemporaryDirectory(dir=self.context.own.folder) as folder:
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            options.log_severity_level = 3  # It would warn that the file suits only this machine.
            OrtSession(part, **self.options(), options=options)
            graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
        types = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info)}
        types |= {one.name: one.data_type for one in graph.initializer}

        def type_of(node: onnx.NodeProto) -> str:
            if _IN_INT8.search(node.op_type):
                return "int8"
            element = next((types[name] for name in node.input[1::-1] if name in types), onnx.TensorProto.FLOAT)
            name = onnx.TensorProto.DataType.Name(element)
            return "tf32" if name == "FLOAT" and self.allows_tf32 else _TYPES.get(name, name.lower())

        return Counter(type_of(node) for node in graph.node if _PRODUCT.search(node.op_type))
