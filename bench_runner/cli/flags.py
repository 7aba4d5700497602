"""The flags of each command, with their help. Each public function adds one command's flags to its parser."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path

from bench_runner import __version__
from bench_runner.comparing.drift import DEFAULT_DRIFT
from bench_runner.core import units


def _argument_type(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Wraps a parser of `units`, so that argparse prints its message and not a generic one."""

    def read(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return read


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError("give a whole number from 1")
    return int(text)


_run_time = _argument_type(units.parse_run_time)
_number = _argument_type(units.parse_number)
_decibels = _argument_type(units.parse_decibels)
_seconds = _argument_type(units.parse_seconds)
_age = _argument_type(units.parse_age)
_size = _argument_type(units.parse_size)
_share = _argument_type(units.parse_share)
_share_of_whole = _argument_type(units.parse_part)


def _add_planning(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own model/, sweep/ or other groups",
    )
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over the listed values")


def _add_primary_config(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-path", "-cp", type=Path, metavar="DIR", help="as --config-dir, and it may hold your own config.yaml")
    add("--config-name", "-cn", metavar="NAME", help="a primary config of your own, in place of config.yaml")


def _add_recording(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=_run_time, metavar="N", help="how long to record the script after --")


def _add_trust(parser: ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="run the code that someone else's file holds or names")


def _add_export_contents(parser: ArgumentParser) -> None:
    parser.add_argument("--untrained", action="store_true", help="export a model whose weights are untrained")
    parser.add_argument("--keep-samples", action="store_true", help="keep your real samples in the export, for check")


def _add_live_code(parser: ArgumentParser) -> None:
    """Adds the flags of the commands that measure other commits and checkouts."""
    _add_planning(parser)
    parser.add_argument(
        "--import-from",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of each commit or checkout to import from before any install, such as src; can be repeated",
    )
    parser.add_argument(
        "--carry",
        action="append",
        default=[],
        metavar="FILE",
        help="a file that each commit takes from the working tree, such as the model's builder; can be repeated",
    )
    _add_trust(parser)


def _add_source(parser: ArgumentParser) -> None:
    parser.add_argument("--from", dest="source", type=Path, metavar="FILE", help="read this results.parquet")


def _add_row_selection(parser: ArgumentParser) -> None:
    _add_source(parser)
    parser.add_argument("--all", action="store_true", help="take every sweep of the store")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="TEST",
        help="keep rows by a column or config key: status=ok, precision=fp32,bf16, 'time_s<50ms'; can be repeated",
    )


def table_or_json(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=["table", "json"], default="table", help="json gives one object")


def sweep(parser: ArgumentParser) -> None:
    _add_planning(parser)
    _add_primary_config(parser)
    _add_recording(parser)
    add = parser.add_argument
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="print what is set in each config, and run nothing")
    add("--package", "-p", metavar="KEY", help="with --cfg, print only this section")
    add("--resolve", action="store_true", help="accepted as in Hydra; --cfg always resolves")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", nargs="?", const="all", choices=topics, metavar="TOPIC", help="Hydra's --info")
    add("--hydra-help", action="store_true", help="list Hydra's flags, keys and groups that work here")
    add("--shell-completion", "-sc", action="store_true", help="with install=bash, zsh or fish, print tab completion")
    add("--version", action="version", version=f"bench-runner {__version__}")


def reproduce(parser: ArgumentParser) -> None:
    _add_planning(parser)
    parser.add_argument("--from", dest="source", type=Path, metavar="FILE", help="a bundle, or a results.parquet")
    parser.add_argument("--snapshot", action="store_true", help="run your code as it was then, not as it is now")
    _add_trust(parser)
    table_or_json(parser)


def bundle(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip", help="a new file")
    table_or_json(parser)


def msst(parser: ArgumentParser) -> None:
    _add_planning(parser)
    add = parser.add_argument
    add("--model_type", required=True, metavar="TYPE", help="such as bs_roformer or mdx23c")
    add("--config_path", required=True, metavar="FILE", help="the model's YAML file")
    add("--start_check_point", metavar="FILE", help="its weights (default: random)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--num_iterations", type=int, default=100, metavar="N", help="timed steps in each process (100)")
    add("--warmup_iterations", type=int, default=10, metavar="N", help="untimed steps before them (10)")
    add("--chunk_size", metavar="SIZE", help="samples, or seconds as 7.8s (default: the file's)")
    add("--batch_size", type=int, default=1, metavar="N", help="chunks in a step (1)")


def profile(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=_run_time, default=30.0, metavar="30", help="how long to watch, from the model's first call")
    add("--out", type=Path, metavar="FILE.html", help="the page (default: a new one in the store)")
    table_or_json(parser)


def tune(parser: ArgumentParser) -> None:
    _add_planning(parser)
    _add_primary_config(parser)
    _add_recording(parser)
    add = parser.add_argument
    add("--max-error", type=_number, metavar="1e-3", help="the output's relative error")
    add("--min-snr", type=_decibels, metavar="40dB", help="against your own setting's output")
    add(
        "--min-agreement",
        type=_share_of_whole,
        metavar="99%",
        help="the share of labels, neighbours or boxes that stay",
    )
    add("--max-wer", type=_share_of_whole, metavar="2%", help="the word error against the original's generated texts")
    add("--budget", type=_seconds, metavar="10min", help="the time for the whole command")
    add("--max-memory", type=_size, metavar="8GiB", help="the size of the card or container")
    add("--max-latency", type=_seconds, metavar="50ms", help="a limit on the p99 of a step, or of a replay's call")
    add("--over", choices=["batch_size", "chunk_size"], help="the size to search (batch_size)")
    add("--step", type=_count, metavar="N", help="try multiples of this (1; for chunks 32 pixels or 1024 samples)")
    add("--max-size", type=_count, metavar="N", help="the largest size to try (4096 steps)")
    add("--out", type=Path, metavar="DIR", help="also export the answer into this new folder")
    _add_export_contents(parser)
    table_or_json(parser)


def fit(parser: ArgumentParser) -> None:
    _add_planning(parser)
    _add_primary_config(parser)
    _add_recording(parser)
    parser.add_argument("--max-memory", type=_size, metavar="12GiB", help="the size of the card or container")
    parser.add_argument("--format", choices=["table", "json"], default="table", help="json gives a list of objects")


def export(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    benchmarks = ["track", "generate", "replay", "inference", "train"]
    parser.add_argument("--benchmark", choices=benchmarks, help="default: the first of these that was measured")
    _add_export_contents(parser)
    table_or_json(parser)


def compare(parser: ArgumentParser) -> None:
    _add_live_code(parser)
    add = parser.add_argument
    add("--live", action="store_true", help="measure A against B now, in pairs; B defaults to A")
    add("--fail-above", type=_share, metavar="5%", help="exit 1 on a confirmed regression in time or memory")
    add(
        "--require-verdict",
        action=BooleanOptionalAction,
        help="exit 3 if a row could not be decided (default: with --fail-above)",
    )
    add("--drift", type=_share, default=DEFAULT_DRIFT, metavar="30%", help="how far stored times may differ by chance")
    add("--format", choices=["table", "json", "markdown"], default="table", help="markdown is for a pull request")
    for side in "ab":
        add(f"--{side}-ref", metavar="COMMIT", help=f"with --live, run {side.upper()}'s code as this commit has it")
        add(f"--{side}-device", metavar="NAME", help=f"take {side.upper()}'s rows from this kind of device")
        add(f"--{side}-checkout", type=Path, metavar="DIR", help=f"with --live, run {side.upper()}'s code from here")
        add(f"--{side}-python", metavar="PYTHON", help=f"with --live, run {side.upper()} in this Python")


def bisect(parser: ArgumentParser) -> None:
    _add_live_code(parser)
    parser.add_argument("--benchmark", metavar="NAME", help="default: the one with the largest regression")
    parser.add_argument("--by", choices=["time", "memory"], help="default: whichever grew more")
    table_or_json(parser)


def history(parser: ArgumentParser) -> None:
    _add_source(parser)
    formats = ["table", "markdown", "csv", "json"]
    parser.add_argument("--format", choices=formats, default="table", help="csv and json have every measurement")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write charts into this HTML file")


def sample_data(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--format", dest="formats", action="append", default=[], metavar="DATA", help="only this, such as stems"
    )


def show(parser: ArgumentParser) -> None:
    _add_row_selection(parser)
    add = parser.add_argument
    add("--sort", action="append", default=[], metavar="KEYS", help="such as model,throughput:desc")
    add("--limit", type=_count, metavar="N", help="keep the first N rows")
    add("--columns", action="append", default=[], metavar="KEYS", help="only these, such as batch_size,time_s")
    add("--pivot", metavar="KEY", help="put this key's values across the columns")
    add(
        "--format",
        choices=["table", "csv", "json", "markdown", "latex", "metrics"],
        default="table",
        help="markdown and latex are for a paper; metrics is CSV with a line for each metric of each row",
    )


def report(parser: ArgumentParser) -> None:
    _add_row_selection(parser)
    add = parser.add_argument
    add("--x", metavar="KEY", help="draw one figure for a paper, against this key or column")
    add("--y", metavar="COLUMN", help="the figure's result, such as time_s")
    add("--by", metavar="KEY", help="the key that gives the figure's colours")
    add("--out", type=Path, metavar="FILE", help="default: report.html, or figure.pdf, which may also be .svg or .png")


def prune(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--older-than", type=_age, metavar="30d", help="only files that were last written that long ago; also w and h")
    add("--yes", action="store_true", help="remove the files; without it, nothing is removed")
    table_or_json(parser)


def status(parser: ArgumentParser) -> None:
    parser.add_argument("--follow", "-f", action="store_true", help="wait for its SLURM jobs")


def resume(parser: ArgumentParser) -> None:
    _add_planning(parser)
    parser.add_argument("--retry", action="store_true", help="also rerun what failed")
