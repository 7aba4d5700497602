"""The `msst` command, which takes the flags of the SESA benchmark script."""

import sys
from argparse import Namespace

from bench_runner import units
from bench_runner.cli.sweep import launch
from bench_runner.errors import UsageError
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.experiment import Plan
from bench_runner.experiment.msst_file import MsstAudio
from bench_runner.experiment.overrides import quoted
from bench_runner.experiment.planner import Planner
from bench_runner.launch.sweeps import runs_on_gpu
from bench_runner.report.checks import print_checks
from bench_runner.report.terminal import make_console, say
from bench_runner.results.table import Row
from bench_runner.status import Status

_ONLY_VERIFY = ("baseline.enabled=false", "timing.warmup=1", "timing.iterations=1", "timing.processes=1")


def run(arguments: Namespace) -> int:
    if arguments.reference not in (None, "test"):
        raise UsageError(f"msst has no form {arguments.reference}. Did you mean test?")
    is_test = arguments.reference == "test"
    defaults: tuple[str, ...] = _ONLY_VERIFY if is_test else ()
    plan = _plan(arguments, *defaults)
    if runs_on_gpu(plan.options):
        defaults = (*defaults, "precision=amp_fp16", "baseline.precision=amp_fp16")
        plan = _plan(arguments, *defaults)
        if not is_test:  # The advice on these two comes from measuring them.
            switches = (
                _plan(arguments, *defaults, "optimize=default", on)
                for on in ("cudnn_benchmark=true", "precision.tf32=true")
            )
            listed = [*plan.experiments, *(experiment for more in switches for experiment in more.experiments)]
            plan = Plan(list({repr(experiment): experiment for experiment in listed}.values()), plan.warnings)

    measured: list[Row] = []

    def describe(rows: list[Row]) -> None:
        measured.extend(rows)
        _print_details(rows)
        if is_test:
            print_checks(make_console(sys.stdout), rows)

    code = launch(plan, arguments.command_line, describe, with_advice=not is_test)
    return code or int(is_test and any(row["status"] == Status.MISMATCH for row in measured))


def _plan(arguments: Namespace, *defaults: str) -> Plan:
    overrides = [
        "model=msst",
        f"model.type={quoted(arguments.model_type)}",
        f"model.config={quoted(arguments.config_path)}",
        "suite=inference",
        "optimize=default,compile,channels_last,jit",
        f"device={quoted(f'cuda:{arguments.device}' if arguments.device.isdecimal() else arguments.device)}",
        f"timing.iterations={arguments.num_iterations}",
        f"timing.warmup={arguments.warmup_iterations}",
        f"batch_size={arguments.batch_size}",
    ]
    if arguments.start_check_point:
        overrides.append(f"model.checkpoint={quoted(arguments.start_check_point)}")
    if arguments.chunk_size:
        overrides.append(f"chunk_size={arguments.chunk_size}")
    return Planner(Composer(arguments.config_dir), [*overrides, *defaults, *arguments.overrides], multirun=True).plan()


def _print_details(rows: list[Row]) -> None:
    row = next((row for row in rows if row["parameters"] is not None), None)
    if row is None:
        return
    model, console = row["config"]["model"], make_console(sys.stdout)
    audio = MsstAudio.of(model["contents"], model["config"])
    say(console, f"Model: {model['type']}, with {row['weights']} weights", "bold")
    say(console, f"  parameters: {row['parameters']:,}, of which {row['trainable_parameters']:,} trainable")
    say(console, f"  size: {units.size(row['model_bytes'])} in {row['dtype']}, on {row['device']}")
    say(console, f"  input: {row['input_shape']} at {audio.sample_rate} Hz, to {units.counted(audio.stems, 'stem')}")
    say(console)
