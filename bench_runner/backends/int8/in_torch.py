"""Chooses which of torchao's two ways quantizes a model for one of PyTorch's modes."""

import platform

from torch import nn

from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.workload import Workload
from bench_runner.core import extras
from bench_runner.status import Unsupported


def quantize_in_torch(job: QuantizationJob, module: nn.Module, workload: Workload) -> nn.Module:
    """Returns the module in int8. torchao is an extra, so it is imported only here."""
    release = extras.needs_newer_torch("torchao")
    if release:
        raise Unsupported(
            f"int8 in PyTorch's modes needs torch {release} or later. Use optimize=onnxruntime or openvino."
        )
    is_on_x86 = job.device_type == "cpu" and platform.machine() == "x86_64"
    can_be_fused = job.config.optimize.fuses_int8 and is_on_x86 and job.config.precision.quantize == "int8"
    if can_be_fused and workload.shapes.is_fixed:  # The quantized graph holds one shape.
        from bench_runner.backends.int8 import whole_graph

        return whole_graph.quantize(job, module, workload)
    from bench_runner.backends.int8 import linear_layers

    return linear_layers.quantize(job, module, workload)
