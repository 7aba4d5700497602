"""The `msst` command, which takes the flags of the SESA benchmark script."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from bench_runner.cli.sweep import launch
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.overrides import quoted
from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.report.checks import print_checks
from bench_runner.report.console import make_console, say
from bench_runner.run.sweep import device_kind_for
from bench_runner.separation.msst.config_file import MsstAudio
from bench_runner.status import Status

_COMPARISON = ("model=msst", "suite=inference", "optimize=default,compile,channels_last,jit")  # as in that script
_ONLY_VERIFY = ("baseline.enabled=false", "timing.warmup=1", "timing.iterations=1", "timing.processes=1")


def run(arguments: Namespace) -> int:
    if arguments.reference not in (None, "test"):
        raise UsageError(f"msst has no form {arguments.reference}. Did you mean test?")
    is_test = arguments.reference == "test"
    plan = _plan(Composer(arguments.config_dir), _overrides_of_flags(arguments), arguments.overrides, is_test)
    measured: list[Row] = []

    def describe(rows: list[Row]) -> None:
        measured.extend(rows)
        _print_details(rows)
        if is_test:
            print_checks(make_console(sys.stdout), rows)

    code = launch(plan, arguments.command_line, describe, with_advice=not is_test)
    if not code and is_test and any(row["status"] == Status.MISMATCH for row in measured):
        return 1
    return code


def _plan(composer: Composer, of_flags: Sequence[str], typed: Sequence[str], only_verifies: bool) -> Plan:
    """Plans the script's comparison of optimize modes. `typed` overrides win over all others."""

    def plan_with(*defaults: str) -> Plan:
        return Planner(composer, [*_COMPARISON, *of_flags, *defaults, *typed], multirun=True).plan()

    defaults = list(_ONLY_VERIFY) if only_verifies else []
    plan = plan_with(*defaults)
    device_kind = device_kind_for(plan.config)
    if not device_kind.is_accelerator:
        return plan
    defaults += ["precision=amp_fp16", "baseline.precision=amp_fp16"]
    plan = plan_with(*defaults)
    if only_verifies or not device_kind.has_cuda_switches:
        return plan
    experiments = list(plan.experiments)
    for switch in ("cudnn_benchmark=true", "precision.tf32=true"):  # The advice on these comes from measuring them.
        experiments += plan_with(*defaults, "optimize=default", switch).experiments
    distinct = {repr(experiment): experiment for experiment in experiments}
    return Plan(list(distinct.values()), plan.warnings)


def _overrides_of_flags(arguments: Namespace) -> list[str]:
    device = f"cuda:{arguments.device}" if arguments.device.isdecimal() else arguments.device
    overrides = [
        f"model.type={quoted(arguments.model_type)}",
        f"model.config={quoted(arguments.config_path)}",
        f"device={quoted(device)}",
        f"timing.iterations={arguments.num_iterations}",
        f"timing.warmup={arguments.warmup_iterations}",
        f"batch_size={arguments.batch_size}",
    ]
    if arguments.start_check_point:
        overrides.append(f"model.checkpoint={quoted(arguments.start_check_point)}")
    if arguments.chunk_size:
        overrides.append(f"chunk_size={arguments.chunk_size}")
    return overrides


def _print_details(rows: list[Row]) -> None:
    """Prints the model's size and input, if any experiment has built it."""
    row = next((row for row in rows if row["parameters"] is not None), None)
    if row is None:
        return
    assert row["model_bytes"] is not None  # It is recorded with the parameters.
    model = row["config"]["model"]
    console = make_console(sys.stdout)
    audio = MsstAudio.of(model["contents"], model["config"])
    say(console, f"Model: {model['type']}, with {row['weights']} weights", "bold")
    say(console, f"  parameters: {row['parameters']:,}, of which {row['trainable_parameters']:,} trainable")
    say(console, f"  size: {units.size(row['model_bytes'])} in {row['dtype']}, on {row['device']}")
    say(console, f"  input: {row['input_shape']} at {audio.sample_rate} Hz, to {units.counted(audio.stems, 'stem')}")
    say(console)
