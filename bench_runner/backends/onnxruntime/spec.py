"""The spec of `optimize=onnxruntime`."""

from bench_runner.backends.runtime.spec import ONNX_EXPORTER, RuntimeSpec
from bench_runner.backends.spec import Usage
from bench_runner.devices.spec import CPU, CUDA


class OnnxRuntimeSpec(RuntimeSpec):
    implementation = "bench_runner.backends.onnxruntime.mode:OnnxRuntimeMode"
    needs = ("onnxruntime", *ONNX_EXPORTER)
    title, quantizer = "ONNX Runtime", "onnxruntime.quantization"

    def refusal(self, usage: Usage) -> str | None:
        name = usage.precision.computes_in
        if refusal := super().refusal(usage):
            return refusal
        if usage.device == CPU and name in ("fp16", "bf16"):
            return f"ONNX Runtime's CPU provider has no {name} kernels for most layers. Try optimize=openvino."
        if usage.device == CUDA and name == "int8":
            return "ONNX Runtime's CUDA provider computes int8 layers in float. Use optimize=tensorrt."
        return None
