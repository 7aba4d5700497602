"""The `optimize` modes that run a model outside PyTorch."""

from typing import ClassVar

from bench_runner.specs.devices import CPU, CUDA
from bench_runner.specs.modes import ModeSpec, Usage
from bench_runner.specs.precision import Precision

_EXPORTER = ("onnx", "onnxscript")


class RuntimeSpec(ModeSpec):
    is_compiled = has_own_allocator = True
    trains = False
    settling_steps = 2
    artifact_suffix = ".zip"
    title: ClassVar[str]
    quantizer: ClassVar[str]

    def libraries_for(self, precision: Precision) -> tuple[str, ...]:
        return (*self.libraries, *[self.quantizer] * bool(precision.quantize))

    def int8_reach(self, precision: Precision) -> str:
        reach = " int8_dynamic takes only large matrix products with weights. For convolutions, use precision=int8."
        return reach if precision.quantize == "int8_dynamic" else ""

    def refusal(self, usage: Usage) -> str | None:
        if usage.is_training:
            return f"{self.title} runs inference only: the exported graph has no backward pass."
        if self.channels_last:
            return f"{self.title} chooses its own layouts, so channels_last would measure the same again."
        return None


class OnnxRuntimeSpec(RuntimeSpec):
    implementation = "bench_runner.modes.runtimes.onnxruntime:OnnxRuntimeMode"
    needs = ("onnxruntime", *_EXPORTER)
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


class OpenVinoSpec(RuntimeSpec):
    implementation = "bench_runner.modes.runtimes.openvino:OpenVinoMode"
    needs = ("openvino", *_EXPORTER)
    title, quantizer = "OpenVINO", "nncf"

    def precision_in_torch(self, precision: Precision) -> Precision:
        """It takes the fp32 graph, and lowers that itself."""
        return Precision(tf32=precision.tf32)

    def refusal(self, usage: Usage) -> str | None:
        elsewhere = "OpenVINO runs on the CPU. Add device=cpu, or use optimize=tensorrt or onnxruntime."
        return super().refusal(usage) or (None if usage.device == CPU else elsewhere)


class TensorRtSpec(RuntimeSpec):
    implementation = "bench_runner.modes.runtimes.tensorrt:TensorRtMode"
    needs = ("tensorrt", *_EXPORTER)
    title, quantizer = "TensorRT", "onnxruntime.quantization"

    def refusal(self, usage: Usage) -> str | None:
        if refusal := super().refusal(usage):
            return refusal
        if usage.device != CUDA:
            return "TensorRT needs an NVIDIA GPU. On a CPU, use optimize=openvino or onnxruntime."
        if usage.precision.quantize == "int8_dynamic":
            return "TensorRT takes int8 only with scales that were calibrated. Use precision=int8."
        return None
