"""The table of commands: for each, the function that runs it, its help and what it accepts."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass

from bench_runner.cli import flags

SWEEP = ""  # the command that has no name


@dataclass(frozen=True, kw_only=True)
class Command:
    """One command of `bench-runner`.

    Besides flags, it takes overrides (`key=value`) and references: other words, such as a signature or a file.
    """

    handler: str  # module:function, in this package
    usage: str = ""
    summary: str
    add_flags: Callable[[ArgumentParser], None] | None = None
    most_references: int = 1
    takes_overrides: bool = False  # Every command takes output_dir=DIR.
    takes_script: bool = False  # whether the user's own command may follow `--`
    needs_script: bool = False
    examples: tuple[str, ...] = ()  # the words after its name, for the end of its --help


COMMANDS = {
    SWEEP: Command(
        handler="sweep:run",
        usage="[-m] [key=value ...]",
        summary="Measures PyTorch models over a grid of settings, and collects the results into parquet.",
        add_flags=flags.sweep,
        takes_script=True,
        most_references=0,
        takes_overrides=True,
    ),
    "reproduce": Command(
        handler="reproduce:run",
        usage="SIGNATURE|SWEEP [key=value ...]",
        summary="Runs a stored experiment or sweep again. Overrides derive a new experiment from it.",
        add_flags=flags.reproduce,
        takes_overrides=True,
        examples=("8aca", "8aca precision=amp_bf16", "my-sweep --snapshot", "my-sweep --from study.zip --trust"),
    ),
    "bundle": Command(
        handler="bundle:run",
        usage="SIGNATURE|SWEEP --out FILE.zip",
        summary="Packs experiments with their results, code and weights into one file that a colleague can reproduce.",
        add_flags=flags.bundle,
        examples=("my-sweep --out study.zip", "8aca --out vocals.zip"),
    ),
    "msst": Command(
        handler="msst:run",
        usage="[test] --model_type TYPE --config_path FILE [key=value ...]",
        summary="Compares the optimize modes on an MSST model, or with `test` checks their outputs.",
        add_flags=flags.msst,
        takes_overrides=True,
        examples=("--model_type bs_roformer --config_path vocals.yaml --start_check_point vocals.ckpt",),
    ),
    "profile": Command(
        handler="profile:run",
        summary="Runs your unedited script for a while, and says where its time goes and what to change.",
        add_flags=flags.profile,
        takes_script=True,
        needs_script=True,
        most_references=0,
        examples=(
            "-- python train.py --epochs 3",
            "--seconds 10 --out profile.html -- python -m demucs song.wav",
            "-- torchrun --nproc-per-node 2 train.py",
        ),
    ),
    "tune": Command(
        handler="tune:run",
        usage="[key=value ...]",
        summary="Finds the fastest way to run a model within your limits, and confirms it.",
        add_flags=flags.tune,
        takes_script=True,
        most_references=0,
        takes_overrides=True,
        examples=(
            "--out fast -- python script.py",
            "model=resnet50 --max-memory 8GiB",
            "model=htdemucs suite=track suite.track.file=song.flac --min-snr 40dB --budget 10min --out fast",
        ),
    ),
    "fit": Command(
        handler="fit:run",
        usage="[key=value ...]",
        summary="Predicts the memory of a size without running it, and the largest that fits.",
        add_flags=flags.fit,
        takes_script=True,
        most_references=0,
        takes_overrides=True,
        examples=(
            "model=htdemucs suite=train batch_size=64 chunk_size=10s --max-memory 12GiB",
            "model=resnet50 device=cuda",
            "--max-memory 12GiB -- python script.py",
        ),
    ),
    "export": Command(
        handler="export:run",
        usage="SIGNATURE --out DIR",
        summary="Writes a measured setting as a folder that runs without bench-runner, and proves it from there.",
        add_flags=flags.export,
        takes_overrides=True,
        examples=("8aca --out fast", "8aca --benchmark train --out fast-step"),
    ),
    "check": Command(
        handler="export:run_check",
        usage="DIR",
        summary="Verifies and times an export on this machine. Exits 1 if its claim fails here.",
        add_flags=flags.table_or_json,
        takes_overrides=True,
        examples=("fast", "fast timing.budget_s=60"),
    ),
    "compare": Command(
        handler="compare:run",
        usage="A B",
        summary="Compares two signatures, runs, sweeps or parquet files, and can gate on regressions.",
        add_flags=flags.compare,
        most_references=2,
        takes_overrides=True,
        examples=("last-week today --fail-above 5%", "8aca --live --a-ref main --b-ref HEAD --fail-above 3%"),
    ),
    "bisect": Command(
        handler="bisect:run",
        usage="SIGNATURE GOOD BAD",
        summary="Finds the commit that made an experiment slower or hungrier.",
        add_flags=flags.bisect,
        most_references=3,
        takes_overrides=True,
        examples=("8aca v1.2 HEAD", "8aca HEAD~30 HEAD --by memory"),
    ),
    "history": Command(
        handler="history:run",
        usage="SIGNATURE",
        summary="Shows an experiment over commits and versions.",
        add_flags=flags.history,
        most_references=2,
        examples=("8aca", "8aca --out history.html", "8aca --from theirs.parquet"),
    ),
    "import": Command(
        handler="importing:run",
        usage="FILE.parquet",
        summary="Merges someone else's results into the store.",
        add_flags=flags.table_or_json,
        examples=("theirs/results.parquet",),
    ),
    "sample-data": Command(
        handler="sample_data:run",
        usage="[DIR]",
        summary="Writes a small data set in each format, and prints a command for each.",
        add_flags=flags.sample_data,
        examples=("", "my-samples --format stems"),
    ),
    "doctor": Command(
        handler="doctor:run",
        summary="Checks this machine and measures its noise.",
        most_references=0,
        examples=("",),
    ),
    "list": Command(
        handler="browse:list_sweeps",
        summary="Lists the sweeps, with name, owner and progress.",
        most_references=0,
        examples=("", "output_dir=/shared/results"),
    ),
    "show": Command(
        handler="show:show",
        usage="[SIGNATURE|SWEEP] [FILE.parquet]",
        summary="Prints or exports results. Default: your latest sweep.",
        add_flags=flags.show,
        most_references=2,
        examples=(
            "--where 'peak_memory_bytes<8GiB' --sort throughput:desc --limit 5",
            "my-sweep --format csv",
            "my-sweep --pivot chunk_size --format latex",
            "8aca",
        ),
    ),
    "report": Command(
        handler="show:report",
        usage="[SIGNATURE|SWEEP] [FILE.parquet]",
        summary="Writes charts and tables into one HTML file, or one figure for a paper. Default: your latest sweep.",
        add_flags=flags.report,
        most_references=2,
        examples=(
            "",
            "my-sweep --out my-sweep.html",
            "my-sweep --x batch_size --y throughput --by precision --out figure.pdf",
        ),
    ),
    "status": Command(
        handler="browse:status",
        usage="[SWEEP]",
        summary="Says how far a sweep has come. Default: your latest.",
        add_flags=flags.status,
        examples=("", "my-sweep --follow"),
    ),
    "logs": Command(
        handler="browse:logs",
        usage="SIGNATURE|RUN|SWEEP",
        summary="Prints an experiment's latest log, or all of a sweep's.",
        examples=("8aca", "my-sweep"),
    ),
    "resume": Command(
        handler="sweep:resume",
        usage="[SWEEP] [launcher.key=value ...]",
        summary="Runs what a sweep left unfinished. Default: your latest.",
        add_flags=flags.resume,
        takes_overrides=True,
        examples=("", "my-sweep --retry launcher.timeout_min=240"),
    ),
    "cancel": Command(
        handler="sweep:cancel",
        usage="[SWEEP]",
        summary="Stops a sweep and keeps what is done. Default: your latest.",
        examples=("", "my-sweep"),
    ),
    "prune": Command(
        handler="prune:run",
        summary="Shows what takes the store's space, and can remove the files that no result needs.",
        add_flags=flags.prune,
        most_references=0,
        examples=("", "--older-than 30d --yes"),
    ),
    "collect": Command(
        handler="browse:collect",
        summary="Brings the parquet files up to date.",
        most_references=0,
        examples=("",),
    ),
}
