"""OpenVINO, on the CPU."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import openvino
import torch

from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.openvino.in_openvino import OpenVinoModel, lasting_core
from bench_runner.backends.runtime.mode import RuntimeMode
from bench_runner.backends.runtime.runtime import Batches, Runtime
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnArrays, OnnxPart

_TYPES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8"}
_PRODUCT = re.compile("Convolution|Deconvolution|FullyConnected|MatMul|RNN|ScaledDotProductAttention")
_FUSED_PRODUCT = re.compile(r"#(?:MatMul|Gemm)\d+#")
_DESCRIPTION = ("layerType", "runtimePrecision", "originalLayersNames")
_DYNAMIC_GROUP = 32  # the activations that share a scale, which is OpenVINO's own choice


class OpenVino(Runtime):
    runner = OpenVinoModel

    def describe(self) -> Figures:
        return {"runtime_version": openvino.__version__.partition("-")[0], "provider": "CPU"}

    def options(self) -> dict[str, Any]:
        precision = self.config.precision
        return {
            "floats": "fp32" if precision.quantize else precision.computes_in,
            "dynamic_group": _DYNAMIC_GROUP if precision.quantize == "int8_dynamic" else 0,
        }

    def load(self, part: OnnxPart) -> RunPart:
        run = super().load(part)
        threads = torch.get_num_threads()
        used = _compiled(run).get_property("INFERENCE_NUM_THREADS")
        if used != threads:
            self.notes.warnings.append(f"OpenVINO uses {used} of the {threads} threads, since it finds no more cores.")
        return run

    def quantize(self, part: OnnxPart, folder: Path, choice: FloatLayers, batches: Batches) -> Path:
        import nncf

        model = lasting_core().read_model(part.file)
        file = folder / f"{part.file.stem}.xml"
        float_nodes = set(part.nodes_of(choice.float_layers))
        # One node of ONNX can become several, whose names start with its own.
        names = [op.get_friendly_name() for op in model.get_ops()]
        names = [name for name in names if name[: name.rfind("#") + 1] in float_nodes]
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
        compiled = _compiled(run)
        is_dynamic = compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") and torch.cpu._is_vnni_supported()
        types: Counter[str] = Counter()
        for op in compiled.get_runtime_model().get_ops():
            kind, runtime_type, fused = (op.get_rt_info()[key].astype(str) for key in _DESCRIPTION)
            input_types = [port.get_element_type().get_type_name() for port in op.inputs()]
            if _PRODUCT.match(kind):  # With dynamic scales, it gives the type of the input from before it is scaled.
                types[input_types[1] if is_dynamic else runtime_type] += 1
            elif kind == "Subgraph":
                products = len(set(_FUSED_PRODUCT.findall(fused)))
                in_int8 = min(products, input_types[1:].count("i8"))  # The first input is the activation.
                float_type = "f32" if runtime_type in ("u8", "i8") else runtime_type
                types += Counter({"i8": in_int8}) + Counter({float_type: products - in_int8})
        renamed: Counter[str] = Counter()
        for name, count in types.items():
            renamed[_TYPES.get(name, name)] += count
        return renamed


def _compiled(run: RunPart) -> openvino.CompiledModel:
    assert isinstance(run, OnArrays) and isinstance(run.run, OpenVinoModel)
    return run.run.compiled


class OpenVinoMode(RuntimeMode):
    runtime = OpenVino
