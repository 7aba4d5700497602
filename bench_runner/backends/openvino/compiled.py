"""What OpenVINO is asked to compile a graph for, and what it then made of it."""

import re
from collections import Counter
from typing import Any

import openvino
import torch

from bench_runner.backends.notes import BuildNotes
from bench_runner.config.precision import Precision
from bench_runner.core.columns import Figures

_INT8 = ("u8", "i8")
_HALF = ("f16", "bf16")
_TYPES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8"}
_PRODUCT = re.compile("Convolution|Deconvolution|FullyConnected|MatMul|RNN|ScaledDotProductAttention")
_FUSED_PRODUCT = re.compile(r"#(?:MatMul|Gemm)\d+#")
_DESCRIPTION = ("layerType", "runtimePrecision", "originalLayersNames")
_DYNAMIC_GROUP = 32  # the activations that share a scale, which is OpenVINO's own choice


def describe() -> Figures:
    return {"runtime_version": openvino.__version__.partition("-")[0], "provider": "CPU"}


def options_for(precision: Precision) -> dict[str, Any]:
    """Returns the keywords of `compile_graph` that follow from the precision."""
    return {
        "floats": "fp32" if precision.quantize else precision.computes_in,
        "dynamic_group": _DYNAMIC_GROUP if precision.quantize == "int8_dynamic" else 0,
    }


def has_dynamic_int8() -> bool:
    """Whether OpenVINO rounds activations as it runs on this CPU. Elsewhere it only stores the weights in int8."""
    return bool(torch.cpu._is_vnni_supported())


def note_threads(compiled: openvino.CompiledModel, notes: BuildNotes) -> None:
    threads = torch.get_num_threads()
    used = compiled.get_property("INFERENCE_NUM_THREADS")
    if used != threads:
        notes.warnings.append(f"OpenVINO uses {used} of the {threads} threads, since it finds no more cores.")


def types_in(compiled: openvino.CompiledModel) -> Counter[str]:
    """Counts the convolutions and matrix products, by the type they compute in."""
    dynamic_group = compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")
    is_dynamic = dynamic_group and has_dynamic_int8()
    types: Counter[str] = Counter()
    for op in compiled.get_runtime_model().get_ops():
        kind, runtime_type, fused = (op.get_rt_info()[key].astype(str) for key in _DESCRIPTION)
        input_types = [port.get_element_type().get_type_name() for port in op.inputs()]
        if _PRODUCT.match(kind):
            if kind == "FullyConnected" and input_types[1] in _HALF:  # It gives the type that weights are stored in.
                runtime_type = input_types[0]
            elif is_dynamic:  # It gives the type of the input from before it is scaled.
                runtime_type = input_types[1]
            elif not dynamic_group and input_types[0] not in _INT8 and input_types[1] in _INT8:
                runtime_type = "int8_weights"
            types[runtime_type] += 1
        elif kind == "Subgraph":
            products = len(set(_FUSED_PRODUCT.findall(fused)))
            in_int8 = min(products, input_types[1:].count("i8"))  # The first input is the activation.
            float_type = "f32" if runtime_type in _INT8 else runtime_type
            types += Counter({"i8": in_int8}) + Counter({float_type: products - in_int8})
    renamed: Counter[str] = Counter()
    for name, count in types.items():
        renamed[_TYPES.get(name, name)] += count
    return renamed
