"""Plans the comparison of optimize modes that the SESA benchmark script makes."""

from collections.abc import Sequence

from bench_runner.config.compose.composer import Composer
from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.run.sweep import device_kind_for

_ONLY_VERIFY = ("baseline.enabled=false", "timing.warmup=1", "timing.iterations=1", "timing.processes=1")


def plan_msst(composer: Composer, of_model: Sequence[str], typed: Sequence[str], only_verifies: bool) -> Plan:
    """`of_model` are the overrides that the script's flags stand for."""

    def planned(*defaults: str) -> Plan:
        own = ["model=msst", "suite=inference", "optimize=default,compile,channels_last,jit", *of_model]
        return Planner(composer, [*own, *defaults, *typed], multirun=True).plan()

    defaults: tuple[str, ...] = _ONLY_VERIFY if only_verifies else ()
    plan = planned(*defaults)
    if not (kind := device_kind_for(plan.config)).is_accelerator:
        return plan
    defaults = (*defaults, "precision=amp_fp16", "baseline.precision=amp_fp16")
    plan = planned(*defaults)
    if only_verifies or not kind.has_cuda_switches:
        return plan
    # The advice on these two comes from measuring them.
    switches = (planned(*defaults, "optimize=default", on) for on in ("cudnn_benchmark=true", "precision.tf32=true"))
    listed = [*plan.experiments, *(experiment for more in switches for experiment in more.experiments)]
    return Plan(list({repr(experiment): experiment for experiment in listed}.values()), plan.warnings)
