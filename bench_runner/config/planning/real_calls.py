"""Plans a replay: refuses one that has no real input, and signs the calls that the user's code gives."""

import json
import mimetypes
from contextlib import suppress
from pathlib import Path

from bench_runner.benchmarks.spec import CallsSpec
from bench_runner.config.config import EXAMPLE, NOISE, Config
from bench_runner.config.planning.asking import ask, ask_benchmarks
from bench_runner.config.planning.examples import draws_one_batch
from bench_runner.config.planning.pins import digest_contents
from bench_runner.config.planning.recorded_calls import has_recorded_calls
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import is_saved_file
from bench_runner.core.tree import Tree
from bench_runner.data.sources.spec import CustomData
from bench_runner.protocol import CallsSummary

_NO_REAL_INPUT = (
    "replay needs real calls. Give verify.input (a text file, a folder of pictures or recordings, or saved tensors), "
    "data, or model.example."
)
_MODULE = "real_calls.user_code"


def plan_real_calls(config: Config, benchmark: str, plain: Tree, has_batch_size: bool) -> None:
    """Fills in the benchmark's `digest`, and the batch size of an example that has one. `plain` has its pins."""
    options = config.suite[benchmark]
    assert isinstance(options, CallsSpec)
    _, source = config.sample_sources(benchmark)
    if source == NOISE:
        raise UsageError(_NO_REAL_INPUT)
    if source == "data" and config.data.source == "stems":
        raise UsageError(f"{benchmark} does not read data=stems. Give a folder of mixtures as verify.input.")
    if config.snapshot:  # which holds the code that the digest is of
        return
    if source == EXAMPLE and has_recorded_calls(config):  # which have their pin
        return

    batch_sizes = options.request_sizes or [config.batch_size_of(benchmark)]
    summary = None
    with suppress(UsageError):  # The worker says more about code that fails.
        if source != "verify.input":
            summary = _summary(config, benchmark, plain, source, batch_sizes)
    if summary and summary["batch_size"] and not (has_batch_size or options.batch_size or options.request_sizes):
        plain["batch_size"] = summary["batch_size"]

    digest = None
    if summary and not (source == EXAMPLE and config.model.saved_example):  # A saved example has its pin.
        digest = CallsSpec.digest_for(summary["digest"], None if summary["batch_size"] else batch_sizes)
    elif source == "data" and plain["data"].get("path") and not isinstance(config.data, CustomData):
        digest = digest_contents(Path(plain["data"]["path"]), plain)
    if options.digest and digest and digest != options.digest and _sizes_in(digest) == _sizes_in(options.digest):
        key = EXAMPLE
        if source == "data":
            key = "data.path" if plain["data"].get("path") else "data.target"
        raise UsageError(
            f"{source} gives other calls than when this experiment was planned. For a new experiment, give {key} again."
        )
    plain["suite"][benchmark]["digest"] = options.digest or digest


def _sizes_in(digest: str) -> str:
    _, _, batch_sizes = digest.partition("@")
    return batch_sizes


def varies_in_size(config: Config) -> bool:
    """Returns whether the real input of a planned config has several sizes, so that one repeated call would mislead."""
    benchmark = next(iter(config.suite))
    _, source = config.sample_sources(benchmark)
    if source == EXAMPLE and has_recorded_calls(config):
        return True
    has_processor = config.model.makes_own_input and not config.model.has_real_example
    path = config.verify.input
    if source == "verify.input" and path and not is_saved_file(path):
        return Path(path).is_dir() or (has_processor and _has_lines_of_many_lengths(Path(path)))
    if source == "data" and not isinstance(config.data, CustomData):
        return has_processor and _processor_keeps_aspect(config)
    if source not in ("verify.input", "data", EXAMPLE):
        return False
    if source == EXAMPLE and not config.model.saved_example and draws_one_batch(str(config.model.example)):
        return False
    with suppress(UsageError):
        summary = _summary(config, benchmark, config.plain(), source, [1])
        return bool(summary and summary["varies"])
    return False


def _processor_keeps_aspect(config: Config) -> bool:
    with suppress(UsageError):
        return bool(ask("sources.hf.requests", "keeps_aspect", "model=hf", config.model.model_dump_json()))
    return False


def _has_lines_of_many_lengths(path: Path) -> bool:
    if (mimetypes.guess_type(path)[0] or "").startswith(("audio", "image")):
        return False
    return len({len(line) for line in path.read_bytes().splitlines() if line.strip(b" \t\0")}) > 1


def _summary(config: Config, benchmark: str, plain: Tree, source: str, batch_sizes: list[int]) -> CallsSummary | None:
    """Has another process read the calls of the user's code or of a saved file. None for any other source."""
    model = plain["model"]
    folders = json.dumps([plain["workdir"], model.get("root")])
    sizes = json.dumps(batch_sizes)
    summary: CallsSummary | None = None
    if source == "verify.input":
        file = plain["verify"]["input"]
        summary = ask_benchmarks(_MODULE, "summarise_saved", source, file, False, digest_contents(Path(file), plain))
    elif source == "data" and isinstance(config.data, CustomData):
        summary = ask_benchmarks(
            _MODULE, "summarise_data", source, json.dumps(plain["data"]), folders, sizes, config.seed
        )
    elif source == EXAMPLE and config.model.saved_example:
        name = config.model.saved_example
        version = plain["pins"][f"model.{name}"]
        summary = ask_benchmarks(_MODULE, "summarise_saved", source, model[name], config.model.trusts_example, version)
    elif source == EXAMPLE:
        chunk_size = config.suite[benchmark].replays_calls and plain["suite"][benchmark]["chunk_size"]
        arguments = (model["example"], folders, chunk_size or plain["chunk_size"], sizes, config.seed)
        summary = ask_benchmarks(_MODULE, "summarise_function", source, *arguments)
    return summary
