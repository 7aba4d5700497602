"""The `tune` command."""

import sys
from argparse import Namespace

import psutil

from bench_runner import units
from bench_runner.cli.browse import refresh_parquet
from bench_runner.errors import UsageError
from bench_runner.experiment import tree
from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.config import Config
from bench_runner.experiment.experiment import Experiment, Plan
from bench_runner.experiment.labels import optimize_label, precision_label
from bench_runner.experiment.planner import Planner
from bench_runner.experiment.signature import identity, signature
from bench_runner.launch import local
from bench_runner.launch.tuning import Candidate, Limits, Rival, Tuner
from bench_runner.report.progress import Progress
from bench_runner.report.terminal import make_console, say
from bench_runner.report.tuning import print_tuning
from bench_runner.results.store import Store
from bench_runner.results.table import Row

_GPU_SETTINGS = {"precision": "fp32,tf32,amp_fp16,amp_bf16", "optimize": "default,channels_last,compile"}
_CPU_SETTINGS = {"optimize": "default,channels_last"}
_CHUNK_STEPS = {"classification": 32, "segmentation": 32, "separation": 1024, "generic": 1}
_MOST_STEPS = 4096


def run(arguments: Namespace) -> int:
    plan = _plan(arguments, {})
    on_gpu = local.runs_on_gpu(plan.options["device"])
    if not {line.partition("=")[0].partition(".")[0] for line in arguments.overrides} & {
        "precision",
        "optimize",
        "cudnn_benchmark",
        "sweep",
    }:
        plan = _plan(arguments, _GPU_SETTINGS if on_gpu else _CPU_SETTINGS)
    config, key = Config.model_validate(plan.options), arguments.over
    step = arguments.step or (1 if key == "batch_size" else _CHUNK_STEPS[config.model.task_name])
    least = -(-_typed_size(arguments, config) // step)
    most = (arguments.max_size or _MOST_STEPS * step) // step
    if most < least:
        raise UsageError(f"--max-size is below the smallest {key} to try, {least * step}.")
    store, messages = Store(config.output_dir), make_console(sys.stderr)
    limits = Limits(arguments.max_memory, arguments.max_latency)
    if not on_gpu and not limits.memory_bytes:  # A machine that runs out of memory takes other programs with it.
        limits = Limits(psutil.virtual_memory().available // 4, limits.latency_s)
        say(messages, f"Without --max-memory, the limit on a CPU is {units.size(limits.memory_bytes or 0)}.")

    with (
        Progress(sys.stderr, store) as progress,
        local.growing_sweep(store, plan, arguments.command_line, progress) as measure,
    ):

        def probe(candidate: Candidate, size: int, rival: Rival | None) -> Row:
            own = tree.copy(plan.experiments[candidate.index].config) | {key: size * step}
            if rival is None:
                own["baseline"]["enabled"] = own["verify"]["enabled"] = False
                own["timing"]["processes"] = 1
            else:
                own["baseline"] |= _as_baseline(plan.experiments[rival.candidate.index]) | {key: rival.size * step}
            return measure(Experiment(signature(own), own))[0]

        names = [_name(experiment) for experiment in plan.experiments]
        tuning = Tuner(names, probe, limits, least, most).run()
    refresh_parquet(store)
    say(messages)
    print_tuning(make_console(sys.stdout), tuning, key, step, most, store)
    return 0 if tuning.winner else 1


def _plan(arguments: Namespace, settings: dict[str, str]) -> Plan:
    # Any size will do for planning. Two make sure that the size reaches the model.
    defaults = ["suite=inference", f"{arguments.over}=2", *(f"{key}={values}" for key, values in settings.items())]
    plan = Planner(Composer(arguments.config_dir), [*defaults, *arguments.overrides], multirun=True).plan()
    if plan.warnings and arguments.over == "chunk_size" and any("changes nothing" in text for text in plan.warnings):
        raise UsageError("model.input has no axis named chunk, so there is no chunk size to tune.")
    first = plan.experiments[0]
    if first.benchmarks not in (["inference"], ["train"]) or first.config["suite"][first.benchmarks[0]][arguments.over]:
        raise UsageError(f"tune takes suite=inference or suite=train, with no {arguments.over} of its own.")
    if plan.options["dry_run"]:
        raise UsageError("tune chooses each probe by the last one's result, so it has no dry run.")
    works = [identity(e.config) | dict.fromkeys(("precision", "optimize", "cudnn_benchmark")) for e in plan.experiments]
    if any(work != works[0] for work in works):
        raise UsageError("tune takes lists only for precision, optimize and cudnn_benchmark.")
    return plan


def _typed_size(arguments: Namespace, config: Config) -> int:
    """A size that is typed is the smallest to try."""
    if not any(line.startswith(f"{arguments.over}=") for line in arguments.overrides):
        return 1
    sides = Chunk.parse(getattr(config, arguments.over)).sides
    if len(sides) != 1:
        raise UsageError("Give the smallest chunk_size to try as one number: samples, or an image's side.")
    return sides[0]


def _as_baseline(experiment: Experiment) -> dict[str, object]:
    config = experiment.config
    return {
        "precision": precision_label(config),
        "optimize": optimize_label(config),
        "cudnn_benchmark": config["cudnn_benchmark"],
        "resolved": {"precision": config["precision"], "optimize": config["optimize"]},
    }


def _name(experiment: Experiment) -> str:
    config = experiment.config
    return f"{precision_label(config)} {optimize_label(config)}" + " cudnn_benchmark" * config["cudnn_benchmark"]
