"""The specs of `optimize=compile` and `compile_regional`."""

from bench_runner.backends.spec import ModeSpec, Usage
from bench_runner.config.precision import Precision
from bench_runner.devices.spec import CUDA
from bench_runner.models.spec import ModelSpec


class CompileSpec(ModeSpec):
    implementation = "bench_runner.backends.compile.mode:CompileMode"
    is_compiled = True
    takes_any_size = True
    generates = True
    takes_compile_mode = True
    fuses_int8 = True
    settling_steps = 3

    def refusal(self, usage: Usage) -> str | None:
        if self.compile_mode == "reduce-overhead" and usage.device != CUDA:
            return "reduce-overhead only adds CUDA graphs, so on a CPU it is optimize=compile again."
        return None

    def set_up_code(self, precision: Precision, model: type[ModelSpec]) -> list[str]:
        if not model.may_use_istft:
            return []
        return [
            "istft = torch.istft  # Compiling it stalls.",
            "torch.istft = torch.compiler.disable(lambda *args, **kwargs: istft(*args, **kwargs))",
        ]

    def code(self, usage: Usage) -> list[str]:
        mode = f', mode="{self.compile_mode}"' if self.compile_mode else ""
        return [f"model = torch.compile(model{mode})"]


class RegionalSpec(CompileSpec):
    implementation = "bench_runner.backends.compile.regional:RegionalMode"
    fuses_int8 = False

    def set_up_code(self, precision: Precision, model: type[ModelSpec]) -> list[str]:
        return []

    def code(self, usage: Usage) -> list[str]:
        mode = f'mode="{self.compile_mode}", ' if self.compile_mode else ""
        return [
            "from bench_runner.portable.compiling import repeated_blocks",
            "torch._dynamo.config.recompile_limit = 256",
            "for block in repeated_blocks(model):",
            f"    block.compile({mode}dynamic=False)",
        ]
