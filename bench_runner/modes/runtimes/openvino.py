"""OpenVINO, on the CPU."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import openvino
import psutil
import torch
from torch import Tensor

from bench_runner.exporting.glue import RunPart
from bench_runner.exporting.onnx_files import OnnxPart
from bench_runner.modes.runtimes.runtime import Batches, RuntimeMode, new_outputs
from bench_runner.specs.columns import ByColumn
from bench_runner.status import Unsupported

_HINTS = {"fp16": "f16", "bf16": "bf16"}
_TYPES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8"}
_PRODUCT = re.compile("Convolution|Deconvolution|FullyConnected|MatMul|RNN|ScaledDotProductAttention")
_FUSED_PRODUCT = re.compile(r"#(?:MatMul|Gemm)\d+#")
_DESCRIPTION = ("layerType", "runtimePrecision", "originalLayersNames")
_DYNAMIC_GROUP = 32  # the activations that share a scale, which is OpenVINO's own choice


class _Request:
    def __init__(self, compiled: Any, part: OnnxPart) -> None:
        self.compiled, self._part, self._request = compiled, part, compiled.create_infer_request()

    def __call__(self, *given: Tensor) -> list[Tensor]:
        request, results = self._request, new_outputs(self._part, torch.device("cpu"))
        for place, x in enumerate(given):
            request.set_input_tensor(place, openvino.Tensor(x.numpy(), shared_memory=True))
        for place, x in enumerate(results):
            request.set_output_tensor(place, openvino.Tensor(x.numpy(), shared_memory=True))
        request.infer(share_outputs=True)
        return results


class OpenVinoMode(RuntimeMode):
    @cached_property
    def _core(self) -> Any:
        return openvino.Core()

    def describe(self) -> ByColumn:
        return {"runtime_version": openvino.__version__.partition("-")[0], "provider": "CPU"}

    def load(self, part: OnnxPart) -> RunPart:
        precision, threads = self.config.precision, torch.get_num_threads()
        hint = _HINTS.get(precision.computes_in, "f32")
        options = {
            "INFERENCE_PRECISION_HINT": hint,  # Its default is bf16 wherever the CPU has that.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _DYNAMIC_GROUP if precision.quantize == "int8_dynamic" else 0,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": threads > (psutil.cpu_count(logical=False) or threads),
            "ENABLE_CPU_PINNING": False,  # as for PyTorch's threads
        }
        compiled = self._core.compile_model(self._core.read_model(part.file), "CPU", options)
        if (used := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != hint:
            raise Unsupported(f"OpenVINO has no {precision.computes_in} on this CPU, and would compute in {used}.")
        if (own := compiled.get_property("INFERENCE_NUM_THREADS")) != threads:
            self.warnings.append(f"OpenVINO uses {own} of the {threads} threads, since it finds no more cores.")
        return _Request(compiled, part)

    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        import nncf

        model, file = self._core.read_model(part.file), folder / f"{part.file.stem}.xml"
        kept = set(part.nodes_of(float_layers))
        # One node of ONNX can become several, whose names start with its own.
        names = [name for op in model.get_ops() if (name := op.get_friendly_name())[: name.rfind("#") + 1] in kept]
        ignored = nncf.IgnoredScope(names=names, validate=False)
        if self.config.precision.quantize == "int8":
            feeds = [[x.numpy() for x in batch] for batch in batches]
            has_attention = any(op.get_type_name() == "Softmax" for op in model.get_ops())
            model = nncf.quantize(
                model,
                nncf.Dataset(feeds),
                subset_size=len(feeds),
                model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
                ignored_scope=ignored,
            )
        else:
            ignored.types = ["Convolution", "GroupConvolution", "ConvolutionBackpropData"]  # They would stay in float.
            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=ignored)
        openvino.save_model(model, file, compress_to_fp16=False)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        assert isinstance(run, _Request)
        is_dynamic = run.compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") and torch.cpu._is_vnni_supported()
        types: Counter[str] = Counter()
        for op in run.compiled.get_runtime_model().get_ops():
            kind, own, fused = (op.get_rt_info()[key].astype(str) for key in _DESCRIPTION)
            inputs = [one.get_element_type().get_type_name() for one in op.inputs()]
            if _PRODUCT.match(kind):  # With dynamic scales, it gives the type of the input from before it is scaled.
                types[inputs[1] if is_dynamic else own] += 1
            elif kind == "Subgraph" and (count := len(set(_FUSED_PRODUCT.findall(fused)))):
                in_int8 = min(count, inputs.count("i8"))
                types += Counter({"i8": in_int8}) + Counter({"f32" if own in ("u8", "i8") else own: count - in_int8})
        return sum((Counter({_TYPES.get(name, name): count}) for name, count in types.items()), Counter())
