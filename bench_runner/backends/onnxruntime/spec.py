"""The spec of `optimize=onnxruntime`."""

from bench_runner.backends.runtime.spec import ONNX_EXPORTER, RuntimeSpec
from bench_runner.backends.spec import Usage
from bench_runner.devices.spec import CPU, CUDA


class OnnxRuntimeSpec(RuntimeSpec):
    implementation = "bench_runner.backends.onnxruntime.mode:OnnxRuntimeMode"
    needs = ("onnxruntime", *ONNX_EXPORTER)
    title = "ONNX Runtime"
    quantizer = "onnxruntime.quantization"
    tuned_on_cpu = ("fp32", "int8", "int8_dynamic")
    tuned_on_gpu = ("fp32", "fp16")
    tuning_order = 1

    def refusal(self, usage: Usage) -> str | None:
        refusal = super().refusal(usage)
        if refusal:
            return refusal
        name = usage.precision.computes_in
        if usage.device == CPU and name in ("fp16", "bf16"):
            return f"ONNX Runtime's CPU provider has no {name} kernels for most layers. Try optimize=openvino."
        if usage.device == CUDA and name == "int8":
            return "ONNX Runtime's CUDA provider computes int8 layers in float. Use optimize=tensorrt."
        return None
