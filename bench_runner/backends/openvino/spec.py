"""The spec of `optimize=openvino`."""

from bench_runner.backends.runtime.spec import ONNX_EXPORTER, RuntimeSpec
from bench_runner.backends.spec import Usage
from bench_runner.config.precision import Precision
from bench_runner.devices.spec import CPU


class OpenVinoSpec(RuntimeSpec):
    implementation = "bench_runner.backends.openvino.mode:OpenVinoMode"
    needs = ("openvino", *ONNX_EXPORTER)
    title = "OpenVINO"
    quantizer = "nncf"
    tuned_on_cpu = ("amp_bf16", "fp32", "int8", "int8_dynamic")
    generates = True
    generation_on_cpu = ("fp32", "int8_weights", "int8_dynamic", "amp_bf16")

    def precision_in_torch(self, precision: Precision) -> Precision:
        # OpenVINO takes the fp32 graph, and lowers that itself.
        return Precision(tf32=precision.tf32)

    def refusal(self, usage: Usage) -> str | None:
        refusal = super().refusal(usage)
        if refusal:
            return refusal
        if usage.device != CPU:
            return "OpenVINO runs on the CPU. Add device=cpu, or use optimize=tensorrt or onnxruntime."
        if usage.generates and usage.precision.quantize == "int8":
            return (
                "No calibrated scale fits a decoder's activations, which have outliers. "
                "Use precision=int8_weights or int8_dynamic."
            )
        return None
