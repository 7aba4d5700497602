"""The spec of `optimize=tensorrt`."""

from bench_runner.backends.runtime.spec import ONNX_EXPORTER, RuntimeSpec
from bench_runner.backends.spec import Usage
from bench_runner.devices.spec import CUDA


class TensorRtSpec(RuntimeSpec):
    implementation = "bench_runner.backends.tensorrt.mode:TensorRtMode"
    needs = ("tensorrt", *ONNX_EXPORTER)
    title = "TensorRT"
    quantizer = "onnxruntime.quantization"
    tuned_on_gpu = ("fp32", "fp16", "int8")

    def refusal(self, usage: Usage) -> str | None:
        refusal = super().refusal(usage)
        if refusal:
            return refusal
        if usage.device != CUDA:
            return "TensorRT needs an NVIDIA GPU. On a CPU, use optimize=openvino or onnxruntime."
        if usage.precision.quantize == "int8_dynamic":
            return "TensorRT takes int8 only with scales that were calibrated. Use precision=int8."
        return None
