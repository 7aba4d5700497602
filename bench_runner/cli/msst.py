"""The `msst` command, which takes the flags of the SESA benchmark script."""

import sys
from argparse import Namespace

from bench_runner.cli.sesa import plan_msst
from bench_runner.cli.sweep import launch
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.overrides import quoted
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.report.checks import print_checks
from bench_runner.report.console import make_console, say
from bench_runner.separation.msst.config_file import MsstAudio
from bench_runner.status import Status


def run(arguments: Namespace) -> int:
    if arguments.reference not in (None, "test"):
        raise UsageError(f"msst has no form {arguments.reference}. Did you mean test?")
    is_test = arguments.reference == "test"
    plan = plan_msst(Composer(arguments.config_dir), _of_flags(arguments), arguments.overrides, is_test)
    measured: list[Row] = []

    def describe(rows: list[Row]) -> None:
        measured.extend(rows)
        _print_details(rows)
        if is_test:
            print_checks(make_console(sys.stdout), rows)

    code = launch(plan, arguments.command_line, describe, with_advice=not is_test)
    return code or int(is_test and any(row["status"] == Status.MISMATCH for row in measured))


def _of_flags(arguments: Namespace) -> list[str]:
    overrides = [
        f"model.type={quoted(arguments.model_type)}",
        f"model.config={quoted(arguments.config_path)}",
        f"device={quoted(f'cuda:{arguments.device}' if arguments.device.isdecimal() else arguments.device)}",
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
