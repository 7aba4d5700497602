"""The spec of `optimize=ctranslate2`."""

from bench_runner.backends.runtime.spec import RuntimeSpec
from bench_runner.backends.spec import Usage
from bench_runner.config.precision import Precision


class CTranslate2Spec(RuntimeSpec):
    implementation = "bench_runner.backends.ctranslate2.mode:CTranslate2Mode"
    needs = ("ctranslate2",)
    title = "CTranslate2"
    quantizer = "ctranslate2"
    generates = True
    settling_steps = 1
    artifact_suffix = None  # type: ignore[assignment]
    generation_on_cpu = ("fp32", "int8_dynamic")
    generation_on_gpu = ("fp32", "amp_fp16", "amp_bf16", "int8_dynamic")
    tuning_order = -1

    def precision_in_torch(self, precision: Precision) -> Precision:
        # CTranslate2 takes the fp32 weights, and lowers those itself.
        return Precision(tf32=precision.tf32)

    def int8_reach(self, precision: Precision) -> str:
        return ""

    def refusal(self, usage: Usage) -> str | None:
        if not usage.generates:
            return "CTranslate2 runs only generation. Use suite=generate, or optimize=onnxruntime or openvino."
        if usage.precision.quantize == "int8_weights":
            return "CTranslate2's int8 rounds the activations too. Use precision=int8_dynamic, or optimize=openvino."
        return super().refusal(usage)
