"""The jobs that a dry run would have submitted."""

from collections.abc import Sequence
from operator import itemgetter

from rich.console import Console

from bench_runner import units
from bench_runner.launch.slurm.packing import Array
from bench_runner.report.fields import Field
from bench_runner.report.terminal import print_table, say


def print_packing(console: Console, arrays: Sequence[Array], scripts: Sequence[str]) -> None:
    lines = [
        {
            "job": f"{number}_{index}",
            "partition": array.launcher.partition or "",
            "constraint": array.launcher.constraint or "",
            "experiments": f"{len(load.tasks):,}",
            "estimate": units.clock(load.estimate_s),
            "limit": units.clock(60 * (array.launcher.timeout_min or 0)),
        }
        for number, array in enumerate(arrays, 1)
        for index, load in enumerate(array.loads)
    ]
    say(console)
    print_table(console, [Field(name, itemgetter(name), at > 2) for at, name in enumerate(lines[0])], lines)
    for number, (array, script) in enumerate(zip(arrays, scripts, strict=True), 1):
        if number == 1 or array.launcher != arrays[number - 2].launcher:
            say(console, f"\nThe script of array {number}:", "bold")
            say(console, script.rstrip())
    hours = sum(map(_hours, arrays))
    gpu_hours = sum(_hours(array) * array.launcher.gpus * (array.launcher.nodes or 1) for array in arrays)
    say(
        console,
        f"\n{units.counted(len(lines), 'job')}: about {units.rate(gpu_hours) if gpu_hours else 0} GPU hours, "
        f"in {units.rate(hours)} job hours. What has not run before is a rough guess.",
    )


def _hours(array: Array) -> float:
    return sum(load.estimate_s for load in array.loads) / 3600
