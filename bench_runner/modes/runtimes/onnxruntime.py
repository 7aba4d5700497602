"""ONNX Runtime, on its CPU or CUDA provider."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from bench_runner.exporting.glue import RunPart
from bench_runner.exporting.onnx_files import OnnxPart
from bench_runner.modes.runtimes.runtime import Batches, RuntimeMode, new_outputs
from bench_runner.specs.columns import ByColumn
from bench_runner.status import Unsupported

_ELEMENTS = {
    torch.float32: "FLOAT",
    torch.float64: "DOUBLE",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    **{dtype: str(dtype).removeprefix("torch.").upper() for dtype in (torch.bool, torch.uint8, torch.int8)},
    **{dtype: str(dtype).removeprefix("torch.").upper() for dtype in (torch.int16, torch.int32, torch.int64)},
}
_TYPES = {"FLOAT": "fp32", "DOUBLE": "fp64", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
_PRODUCT = re.compile("Conv|MatMul|Gemm|Attention|LSTM|GRU|RNN|Einsum")
_IN_INT8 = re.compile("^Q|Integer|DynamicQuantize")


class OnnxRuntimeMode(RuntimeMode):
    @property
    def _provider(self) -> str:
        return f"{self.device_type.upper()}ExecutionProvider"

    def describe(self) -> ByColumn:
        if self._provider not in onnxruntime.get_available_providers():
            raise Unsupported(
                "This ONNX Runtime has no CUDA provider. In the bench-runner checkout, run: "
                "pip uninstall onnxruntime && pip install '.[onnxruntime-gpu]'"
            )
        return {"runtime_version": onnxruntime.__version__, "provider": self._provider}

    def load(self, part: OnnxPart) -> RunPart:
        session, device = self._session(part, self._options()), self.context.device.torch_device
        binding, where = session.io_binding(), (device.type, device.index or 0)
        inputs, outputs = (
            [(name, *where, getattr(onnx.TensorProto, _ELEMENTS[dtype]), shape) for name, (shape, dtype) in own.items()]
            for own in (part.inputs, part.outputs)
        )
        wait = self.context.device.synchronize  # It computes on a stream of its own, and returns once that is idle.

        def run(*given: Tensor) -> list[Tensor]:
            results = new_outputs(part, device)
            for port, x in zip(inputs, given, strict=True):
                binding.bind_input(*port, x.data_ptr())
            for port, x in zip(outputs, results, strict=True):
                binding.bind_output(*port, x.data_ptr())
            wait()
            session.run_with_iobinding(binding)
            return results

        return run

    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        from bench_runner.exporting import onnx_int8

        file = folder / part.file.name
        if self.config.precision.quantize == "int8":
            onnx_int8.quantize_static(part, file, float_layers, batches, self.context.own.folder)
        else:
            onnx_int8.quantize_dynamic(part, file, float_layers)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        options = self._options()
        with tempfile.TemporaryDirectory(dir=self.context.own.folder) as folder:
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            options.log_severity_level = 3  # It would warn that the file suits only this machine.
            self._session(part, options)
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

    def _options(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
        if self.has_torch_between:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.device_type == "cuda":  # Or it would move single nodes to the CPU, with at most a warning.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        elif not torch.cpu._is_vnni_supported():  # There its quickest int8 products can overflow.
            options.add_session_config_entry("session.x64quantprecision", "1")
        return options

    def _session(self, part: OnnxPart, options: Any) -> Any:
        on_cuda = {
            "device_id": self.context.device.torch_device.index,
            "use_tf32": int(self.allows_tf32),
            "cudnn_conv_algo_search": "EXHAUSTIVE" if self.config.cudnn_benchmark else "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",  # Or it would hold up to twice what it needs.
        }
        providers = [(self._provider, on_cuda if self.device_type == "cuda" else {})]
        # That fusion would take a product with a float bias before int8's could, and unpack its weights in every call.
        without = ["MatMulAddFusion"] if self.config.precision.quantize == "int8" else []
        session = onnxruntime.InferenceSession(
            part.file, options, providers, enable_fallback=False, disabled_optimizers=without
        )
        session.disable_fallback()
        if session.get_providers()[0] != self._provider:
            raise Unsupported(f"ONNX Runtime could not start its {self._provider}. The log says why.")
        return session
