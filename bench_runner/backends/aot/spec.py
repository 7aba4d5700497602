"""The spec of `optimize=aot`."""

from bench_runner.backends.spec import ModeSpec, Usage


class AotSpec(ModeSpec):
    implementation = "bench_runner.backends.aot.mode:AotMode"
    is_compiled = True
    takes_any_size = True
    records_autocast = True
    fuses_int8 = True
    trains = False
    settling_steps = 2
    artifact_suffix = ".pt2"

    def refusal(self, usage: Usage) -> str | None:
        if usage.is_training:
            return "AOTInductor compiles for inference only."
        return None

    def code(self, usage: Usage) -> list[str]:
        return [
            "package = torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)))",
            "model = torch._inductor.aoti_load_package(package)",
        ]
