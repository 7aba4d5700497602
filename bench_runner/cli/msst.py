"""The `msst` command, which takes the flags of the SESA benchmark script."""

import sys
from argparse import Namespace

from bench_runner import units
from bench_runner.cli.sweep import launch
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.experiment import Plan
from bench_runner.experiment.msst_file import MsstAudio
from bench_runner.experiment.overrides import quoted
from bench_runner.experiment.planner import Planner
from bench_runner.launch.devices import Devices
from bench_runner.launch.workers import WorkerPool
from bench_runner.report.terminal import make_console, say
from bench_runner.results.table import Row


def run(arguments: Namespace) -> int:
    plan = _plan(arguments)
    if _runs_on_gpu(plan.options["device"]):
        plan = _plan(arguments, "precision=amp_fp16")
    return launch(plan, arguments.command_line, _print_details)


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


def _runs_on_gpu(device: str) -> bool:
    if device != "auto":
        return device != "cpu"
    with WorkerPool() as pool:
        return Devices(pool).resolve(device) != "cpu"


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
