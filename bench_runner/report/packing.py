"""The jobs that a dry run would have submitted."""

from operator import itemgetter

from rich.console import Console

from bench_runner.core import units
from bench_runner.report.console import Field, print_table, say
from bench_runner.run.launcher import Preview

_NUMBERS = ("experiments", "estimate", "limit")


def print_packing(console: Console, preview: Preview) -> None:
    lines = [
        {
            "job": job.name,
            **job.place,
            "experiments": f"{job.experiments:,}",
            "estimate": units.clock(job.estimate_s),
            "limit": units.clock(job.limit_s),
        }
        for job in preview.jobs
    ]
    say(console)
    print_table(console, [Field(name, itemgetter(name), name in _NUMBERS) for name in lines[0]], lines)
    for name, script in preview.scripts.items():
        say(console, f"\nThe script of {name}:", "bold")
        say(console, script)
    hours = sum(job.estimate_s for job in preview.jobs) / 3600
    gpu_hours = sum(job.estimate_s * job.gpus for job in preview.jobs) / 3600
    say(
        console,
        f"\n{units.counted(len(lines), 'job')}: about {units.rate(gpu_hours) if gpu_hours else 0} GPU hours, "
        f"in {units.rate(hours)} job hours. What has not run before is a rough guess.",
    )
