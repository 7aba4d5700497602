"""The commands, their options and their help."""

import argparse
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench_runner import __version__
from bench_runner.comparing.drift import DEFAULT_DRIFT
from bench_runner.config.output_dir import output_dir_of
from bench_runner.core import units
from bench_runner.core.errors import UsageError, nearest

Parser = argparse.ArgumentParser

SWEEP = ""  # the command that has no name

_EXAMPLES = """\
examples:
  bench-runner model=htdemucs chunk_size=4s
  bench-runner -m model=resnet18,resnet50 batch_size=1,8 precision=fp32,amp_bf16
  bench-runner sweep=demo dry_run=true
  bench-runner model=custom model.target=net.py:build model.input='[batch,3,chunk,chunk]' chunk_size=64

main keys (--cfg job prints them all):
  model       resnet18 resnet50 segnet waveunet htdemucs hdemucs demucs dora msst hf timm torchvision custom
  batch_size  a number
  chunk_size  131584 or 7.8s for audio; 224 or 512x1024 for images
  precision   fp32 fp32_strict tf32 amp_fp16 amp_bf16 fp16 bf16 int8 int8_dynamic
  optimize    default channels_last jit compile compile_regional compile_reduce_overhead compile_max_autotune aot
              onnxruntime openvino tensorrt
  suite       default inference train track loader collate pipeline validate demucs regseg
  data        synthetic image_folder segmentation_folder zip hdf5 stems custom; then data.path, data.workers
  device      auto cpu cuda cuda:N
  launcher    local slurm; then launcher.partition, launcher.wait=false and others
  sweep       a preset of conf/sweep/, such as demo, batch or precision
  output_dir  the store, for every command (default: outputs)

exit codes: 0 every row is an answer, 1 some row failed, 2 the command is wrong and nothing ran,
            3 a gate or a check could not decide
"""


@dataclass(frozen=True)
class Command:
    handler: str  # module:function, in this package
    usage: str
    summary: str
    add_options: Callable[[Parser], object] = lambda parser: None
    most_references: int = 1
    takes_overrides: bool = False


def _config_dir(parser: Parser) -> None:
    parser.add_argument(
        "--config-dir", "-cd", type=Path, action="append", default=[], metavar="DIR",
        help="a folder with your own model/, sweep/ or other groups",
    )  # fmt: skip
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over the listed values")


def _sweep_options(parser: Parser) -> None:
    _config_dir(parser)
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="a main config of your own, in --config-dir")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print each experiment's config and run nothing")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg, print only this section")
    parser.add_argument("--resolve", action="store_true", help="accepted as in Hydra; --cfg always resolves")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics, metavar="TOPIC", help="Hydra's --info")
    parser.add_argument("--version", action="version", version=f"bench-runner {__version__}")


def _reproduce_options(parser: Parser) -> None:
    _config_dir(parser)
    parser.add_argument("--from", dest="source", type=Path, metavar="FILE", help="take it from this results.parquet")
    parser.add_argument("--snapshot", action="store_true", help="run your code as it was then, not as it is now")
    parser.add_argument("--trust", action="store_true", help="run the code that someone else's rows name")


def _resume_options(parser: Parser) -> None:
    _config_dir(parser)
    parser.add_argument("--retry", action="store_true", help="also rerun what failed")


def _msst_options(parser: Parser) -> None:
    _config_dir(parser)
    parser.add_argument("--model_type", required=True, metavar="TYPE", help="such as bs_roformer or mdx23c")
    parser.add_argument("--config_path", required=True, metavar="FILE", help="the model's YAML file")
    parser.add_argument("--start_check_point", metavar="FILE", help="its weights (default: random)")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--num_iterations", type=int, default=100, metavar="N", help="timed steps in each process (100)"
    )
    parser.add_argument("--warmup_iterations", type=int, default=10, metavar="N", help="untimed steps before them (10)")
    parser.add_argument("--chunk_size", metavar="SIZE", help="samples, or seconds as 7.8s (default: the file's)")
    parser.add_argument("--batch_size", type=int, default=1, metavar="N", help="chunks in a step (1)")


def _option_type(parse: Callable[[str], float]) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number from 1")
    return int(text)


def _tune_options(parser: Parser) -> None:
    _config_dir(parser)
    add = parser.add_argument
    add("--max-error", type=_option_type(units.parse_number), metavar="1e-3", help="the output's relative error")
    add("--min-snr", type=_option_type(units.parse_decibels), metavar="40dB", help="against your own setting's output")
    add("--min-agreement", type=_option_type(units.parse_part), metavar="99%", help="the share of labels that stay")
    add("--budget", type=_option_type(units.parse_seconds), metavar="10min", help="the time for the whole command")
    add("--max-memory", type=_option_type(units.parse_size), metavar="8GiB", help="the size of the card or container")
    add("--max-latency", type=_option_type(units.parse_seconds), metavar="50ms", help="a limit on a step's p99")
    add("--over", choices=["batch_size", "chunk_size"], default="batch_size", help="the size to search (batch_size)")
    add("--step", type=_count, metavar="N", help="try multiples of this (1; for chunks 32 pixels or 1024 samples)")
    add("--max-size", type=_count, metavar="N", help="the largest size to try (4096 steps)")
    add("--out", type=Path, metavar="DIR", help="also export the answer into this new folder")
    _folder_options(parser)
    add("--format", choices=["table", "json"], default="table", help="json gives one object")


def _folder_options(parser: Parser) -> None:
    parser.add_argument("--untrained", action="store_true", help="export a model whose weights are untrained")
    parser.add_argument("--keep-samples", action="store_true", help="keep your real samples in the export, for check")


def _fit_options(parser: Parser) -> None:
    _config_dir(parser)
    add = parser.add_argument
    add("--max-memory", type=_option_type(units.parse_size), metavar="12GiB", help="the size of the card or container")
    add("--format", choices=["table", "json"], default="table", help="json gives a list of objects")


def _check_options(parser: Parser) -> None:
    parser.add_argument("--format", choices=["table", "json"], default="table", help="json gives one object")


def _export_options(parser: Parser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    benchmarks = ["track", "inference", "train"]
    parser.add_argument("--benchmark", choices=benchmarks, help="default: the first of these that was measured")
    _folder_options(parser)
    _check_options(parser)


def _live_options(parser: Parser) -> None:
    _config_dir(parser)
    parser.add_argument(
        "--import-from", action="append", default=[], metavar="DIR",
        help="a folder of each commit or checkout to import from before any install, such as src; can be repeated",
    )  # fmt: skip
    parser.add_argument(
        "--carry", action="append", default=[], metavar="FILE",
        help="a file that each commit takes from the working tree, such as the model's builder; can be repeated",
    )  # fmt: skip
    parser.add_argument("--trust", action="store_true", help="run the code that someone else's rows name")


def _bisect_options(parser: Parser) -> None:
    _live_options(parser)
    parser.add_argument("--benchmark", metavar="NAME", help="default: the one with the largest regression")
    parser.add_argument("--by", choices=["time", "memory"], help="default: whichever grew more")
    _check_options(parser)


def _source_option(parser: Parser) -> None:
    parser.add_argument("--from", dest="source", type=Path, metavar="FILE", help="read this results.parquet")


def _history_options(parser: Parser) -> None:
    _source_option(parser)
    formats = ["table", "markdown", "csv", "json"]
    parser.add_argument("--format", choices=formats, default="table", help="csv and json have every measurement")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write charts into this HTML file")


def _compare_options(parser: Parser) -> None:
    _live_options(parser)
    add, share = parser.add_argument, _option_type(units.parse_share)
    add("--live", action="store_true", help="measure A against B now, in pairs; B defaults to A")
    add("--fail-above", type=share, metavar="5%", help="exit 1 on a confirmed regression in time or memory")
    verdict = "exit 3 if a row could not be decided (default: with --fail-above)"
    add("--require-verdict", action=argparse.BooleanOptionalAction, help=verdict)
    add("--drift", type=share, default=DEFAULT_DRIFT, metavar="30%", help="how far stored times may differ by chance")
    add("--format", choices=["table", "json", "markdown"], default="table", help="markdown is for a pull request")
    for side in "ab":
        add(f"--{side}-ref", metavar="COMMIT", help=f"with --live, run {side.upper()}'s code as this commit has it")
        add(f"--{side}-device", metavar="NAME", help=f"take {side.upper()}'s rows from this kind of device")
        add(f"--{side}-checkout", type=Path, metavar="DIR", help=f"with --live, run {side.upper()}'s code from here")
        add(f"--{side}-python", metavar="PYTHON", help=f"with --live, run {side.upper()} in this Python")


def _selection_options(parser: Parser) -> None:
    _source_option(parser)
    parser.add_argument("--all", action="store_true", help="take every sweep of the store")
    parser.add_argument(
        "--where", action="append", default=[], metavar="TEST",
        help="keep rows by a column or config key: status=ok, precision=fp32,bf16, 'time_s<50ms'; can be repeated",
    )  # fmt: skip


def _show_options(parser: Parser) -> None:
    _selection_options(parser)
    add = parser.add_argument
    add("--sort", action="append", default=[], metavar="KEYS", help="such as model,throughput:desc")
    add("--limit", type=_count, metavar="N", help="keep the first N rows")
    add("--columns", action="append", default=[], metavar="KEYS", help="only these, such as batch_size,time_s")
    formats = ["table", "csv", "json", "markdown", "metrics"]
    add("--format", choices=formats, default="table", help="metrics is CSV with a line for each metric of each row")


def _report_options(parser: Parser) -> None:
    _selection_options(parser)
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")


# A command's --help ends with these.
_COMMAND_EXAMPLES = {
    "reproduce": ("8aca", "8aca precision=amp_bf16", "my-sweep --snapshot", "8aca --from theirs.parquet"),
    "msst": ("--model_type bs_roformer --config_path vocals.yaml --start_check_point vocals.ckpt",),
    "tune": (
        "model=resnet50 --max-memory 8GiB",
        "model=htdemucs suite=track suite.track.file=song.flac --min-snr 40dB --budget 10min --out fast",
    ),
    "fit": ("model=htdemucs suite=train batch_size=64 chunk_size=10s --max-memory 12GiB", "model=resnet50 device=cuda"),
    "export": ("8aca --out fast", "8aca --benchmark train --out fast-step"),
    "check": ("fast", "fast timing.budget_s=60"),
    "compare": ("last-week today --fail-above 5%", "8aca --live --a-ref main --b-ref HEAD --fail-above 3%"),
    "bisect": ("8aca v1.2 HEAD", "8aca HEAD~30 HEAD --by memory"),
    "history": ("8aca", "8aca --out history.html", "8aca --from theirs.parquet"),
    "import": ("theirs/results.parquet",),
    "sample-data": ("", "my-samples --format stems"),
    "doctor": ("",),
    "list": ("", "output_dir=/shared/results"),
    "show": ("--where 'peak_memory_bytes<8GiB' --sort throughput:desc --limit 5", "my-sweep --format csv", "8aca"),
    "report": ("", "my-sweep --out my-sweep.html"),
    "status": ("", "my-sweep --follow"),
    "logs": ("8aca", "my-sweep"),
    "resume": ("", "my-sweep --retry launcher.timeout_min=240"),
    "cancel": ("", "my-sweep"),
    "collect": ("",),
}

COMMANDS = {
    SWEEP: Command(
        "sweep:run", "[-m] [key=value ...]",
        "Measures PyTorch models over a grid of settings, and collects the results into parquet.",
        _sweep_options, most_references=0, takes_overrides=True,
    ),
    "reproduce": Command(
        "reproduce:run", "SIGNATURE|SWEEP [key=value ...]",
        "Runs a stored experiment or sweep again. Overrides derive a new experiment from it.",
        _reproduce_options, takes_overrides=True,
    ),
    "msst": Command(
        "msst:run", "[test] --model_type TYPE --config_path FILE [key=value ...]",
        "Compares the optimize modes on an MSST model, or with `test` checks their outputs.",
        _msst_options, takes_overrides=True,
    ),
    "tune": Command(
        "tune:run", "key=value ...",
        "Finds the fastest way to run a model within your limits, and confirms it.",
        _tune_options, most_references=0, takes_overrides=True,
    ),
    "fit": Command(
        "fit:run", "key=value ...", "Predicts the memory of a size without running it, and the largest that fits.",
        _fit_options, most_references=0, takes_overrides=True,
    ),
    "export": Command(
        "export:run", "SIGNATURE --out DIR",
        "Writes a measured setting as a folder that runs without bench-runner, and proves it from there.",
        _export_options, takes_overrides=True,
    ),
    "check": Command(
        "export:run_check", "DIR", "Verifies and times an export on this machine. Exits 1 if its claim fails here.",
        _check_options, takes_overrides=True,
    ),
    "compare": Command(
        "compare:run", "A B",
        "Compares two signatures, runs, sweeps or parquet files, and can gate on regressions.",
        _compare_options, most_references=2, takes_overrides=True,
    ),
    "bisect": Command(
        "bisect:run", "SIGNATURE GOOD BAD", "Finds the commit that made an experiment slower or hungrier.",
        _bisect_options, most_references=3, takes_overrides=True,
    ),
    "history": Command(
        "history:run", "SIGNATURE", "Shows an experiment over commits and versions.", _history_options,
        most_references=2,
    ),
    "import": Command(
        "importing:run", "FILE.parquet", "Merges someone else's results into the store.", _check_options
    ),
    "sample-data": Command(
        "sample_data:run", "[DIR]", "Writes a small data set in each format, and prints a command for each.",
        lambda parser: parser.add_argument(
            "--format", dest="formats", action="append", default=[], metavar="DATA", help="only this, such as stems"
        ),
    ),
    "doctor": Command("doctor:run", "", "Checks this machine and measures its noise.", most_references=0),
    "list": Command("browse:list_sweeps", "", "Lists the sweeps, with name, owner and progress.", most_references=0),
    "show": Command(
        "show:show", "[SIGNATURE|SWEEP] [FILE.parquet]", "Prints or exports results. Default: your latest sweep.",
        _show_options, most_references=2,
    ),
    "report": Command(
        "show:report", "[SIGNATURE|SWEEP] [FILE.parquet]",
        "Writes charts and tables into one HTML file. Default: your latest sweep.", _report_options, most_references=2,
    ),
    "status": Command(
        "browse:status", "[SWEEP]", "Says how far a sweep has come. Default: your latest.",
        lambda parser: parser.add_argument("--follow", "-f", action="store_true", help="wait for its SLURM jobs"),
    ),
    "logs": Command("browse:logs", "SIGNATURE|RUN|SWEEP", "Prints an experiment's latest log, or all of a sweep's."),
    "resume": Command(
        "sweep:resume", "[SWEEP] [launcher.key=value ...]", "Runs what a sweep left unfinished. Default: your latest.",
        _resume_options, takes_overrides=True,
    ),
    "cancel": Command("sweep:cancel", "[SWEEP]", "Stops a sweep and keeps what is done. Default: your latest."),
    "collect": Command("browse:collect", "", "Brings the parquet files up to date.", most_references=0),
}  # fmt: skip


def _is_override(word: str) -> bool:
    return bool(re.match(r"[+~]*[\w./@-]+=|~", word))


def _parser(name: str) -> Parser:
    command = COMMANDS[name]
    listed = "".join(f"  {other:<12} {COMMANDS[other].summary}\n" for other in COMMANDS if other)
    examples = "".join(f"  bench-runner {name} {words}".rstrip() + "\n" for words in _COMMAND_EXAMPLES.get(name, ()))
    parser = Parser(
        prog=f"bench-runner {name}".strip(),
        usage=" ".join(filter(None, ("%(prog)s", command.usage, "[options]", name and "[output_dir=DIR]"))),
        description=command.summary,
        epilog=f"examples:\n{examples}" if name else f"commands (each has --help):\n{listed}\n{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    command.add_options(parser)
    return parser


def parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    """The command's name and its arguments, with `references`, `overrides`, `output_dir` and `command_line`."""
    first = next((word for word in words if not _is_override(word)), SWEEP)
    name = first if first in COMMANDS else SWEEP
    rest = list(words)
    if name:
        rest.remove(name)
    command = COMMANDS[name]
    arguments = _parser(name).parse_intermixed_args(rest)
    arguments.command_line = shlex.join(["bench-runner", *words])
    arguments.overrides = [word for word in arguments.words if _is_override(word)]
    arguments.references = [word for word in arguments.words if not _is_override(word)]
    arguments.reference = arguments.references[0] if arguments.references else None
    for word in arguments.references[command.most_references :]:
        if name:
            raise UsageError(f"{word} is one word too many. Usage: bench-runner {name} {command.usage}")
        hint = nearest(word, filter(None, COMMANDS), most_listed=0)
        raise UsageError(f"{word} is neither a command nor key=value (written without spaces). {hint}")
    arguments.output_dir = output_dir_of(arguments.overrides)
    for key in (override.partition("=")[0] for override in arguments.overrides):
        if key.lstrip("+") != "output_dir" and not command.takes_overrides:
            hint = f" To filter, write --where {key}=..." if name in ("show", "report") else ""
            raise UsageError(f"{name} takes no {key}=..., only output_dir=DIR.{hint}")
    return name, arguments
