"""The spec of `optimize=jit`."""

from bench_runner.backends.spec import ModeSpec, Usage
from bench_runner.config.precision import Precision
from bench_runner.models.spec import ModelSpec


class JitSpec(ModeSpec):
    implementation = "bench_runner.backends.jit.mode:JitMode"
    first_steps = 3  # TorchScript profiles one call and optimises on the next.
    settling_steps = 3
    artifact_suffix = ".pt"
    records_autocast = True

    def refusal(self, usage: Usage) -> str | None:
        if usage.is_training and usage.ranks > 1:
            return "A trace would leave out the exchange of gradients between the ranks."
        return None

    def set_up_code(self, precision: Precision, model: type[ModelSpec]) -> list[str]:
        if not precision.autocast:
            return []
        return ["torch._C._jit_set_autocast_mode(False)  # The trace records the casts itself."]

    def code(self, usage: Usage) -> list[str]:
        trace = "torch.jit.trace(model, x, strict=False, check_trace=False)"
        if usage.is_training:
            return [f"model = {trace}"]
        return [f"model = torch.jit.freeze({trace})"]
