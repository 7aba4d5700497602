"""The `optimize` modes that run a model outside PyTorch."""

from typing import ClassVar

from bench_runner.backends.spec import ModeSpec, Usage
from bench_runner.config.precision import Precision

ONNX_EXPORTER = ("onnx", "onnxscript")


class RuntimeSpec(ModeSpec):
    is_compiled = True
    has_own_allocator = True
    takes_any_size = True
    trains = False
    settling_steps = 2
    artifact_suffix = ".zip"
    title: ClassVar[str]  # its name in messages

    def int8_reach(self, precision: Precision) -> str:
        if precision.quantize != "int8_dynamic":
            return ""
        return " int8_dynamic takes only large matrix products with weights. For convolutions, use precision=int8."

    def refusal(self, usage: Usage) -> str | None:
        if usage.is_training:
            return f"{self.title} runs inference only: the exported graph has no backward pass."
        if self.channels_last:
            return f"{self.title} chooses its own layouts, so channels_last would measure the same again."
        return None
