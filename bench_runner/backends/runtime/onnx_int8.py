"""Quantizes an ONNX file with calibrated scales, through ONNX Runtime's quantizer."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from torch import Tensor

from bench_runner.backends.artifact_cache import name_for
from bench_runner.portable.parts import OnnxPart

_WITH_WEIGHTS = ["Conv", "Gemm", "MatMul"]
# Between two int8 convolutions, these would otherwise cost a conversion each way.
_BETWEEN_CONVOLUTIONS = ["Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool"]
_FOR_CPU = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}  # whose kernel can return floats
# TensorRT takes only symmetric int8, and biases in float.
_FOR_TENSORRT = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "DedicatedQDQPair": True,
    "OpTypesToExcludeOutputQuantization": _WITH_WEIGHTS,
}


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, part: OnnxPart, batches: Iterable[Sequence[Tensor]]) -> None:
        self._feeds = ({name: x.cpu().numpy() for name, x in zip(part.inputs, batch, strict=True)} for batch in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantize_static(
    part: OnnxPart,
    file: Path,
    float_layers: Collection[str],
    batches: Iterable[Sequence[Tensor]],
    keep_in: Path,
    for_tensorrt: bool = False,
) -> None:
    """Writes the part with calibrated scales. The ranges stay in `keep_in`, for a try with other layers in float."""
    graph = onnx.load(part.file, load_external_data=False).graph
    made_by = {name: node for node in graph.node for name in node.output}
    convolved: set[str] = set()
    for node in graph.node:
        follows = node.op_type in _BETWEEN_CONVOLUTIONS and all(
            made_by[name].name in convolved for name in node.input if name in made_by
        )
        if node.op_type == "Conv" or (follows and node.input[0] in made_by and not for_tensorrt):
            convolved.add(node.name)
    weights = {weight.name for weight in graph.initializer}
    products = {node.name for node in graph.node if node.op_type in _WITH_WEIGHTS and node.input[1] in weights}
    chosen = (convolved | products) - set(part.nodes_of(float_layers))
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        source = Path(folder, part.file.name)  # The quantizer writes beside its input, which others may be reading.
        for original in part.file.parent.glob(f"{part.file.name}*"):
            shutil.copy(original, folder)
        quantization.quantize_static(
            source,
            file,
            _Reader(part, batches),
            op_types_to_quantize=[*_WITH_WEIGHTS, *_BETWEEN_CONVOLUTIONS],
            nodes_to_exclude=[node.name for node in graph.node if node.name not in chosen],
            per_channel=True,
            activation_type=QuantType.QInt8 if for_tensorrt else QuantType.QUInt8,
            use_external_data_format=True,
            calibration_cache_path=keep_in / f"ranges-{name_for(part.file, os.getpid())}.json",
            extra_options=_FOR_TENSORRT if for_tensorrt else _FOR_CPU,
        )
