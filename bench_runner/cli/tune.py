"""The `tune` command."""

import sys
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial

import psutil

from bench_runner import scheduler, units
from bench_runner.cli import attach
from bench_runner.cli.browse import refresh_parquet
from bench_runner.errors import UsageError
from bench_runner.experiment import tree
from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.config import Config
from bench_runner.experiment.experiment import Experiment, Plan
from bench_runner.experiment.keys import SETTING
from bench_runner.experiment.labels import optimize_label, precision_label, setting_label
from bench_runner.experiment.planner import Planner
from bench_runner.experiment.signature import signature
from bench_runner.launch import local, sweeps
from bench_runner.launch.devices import Devices
from bench_runner.launch.free_gpus import avoiding_busy_gpus
from bench_runner.launch.growing import growing
from bench_runner.launch.preflight import check_and_fetch
from bench_runner.launch.slurm.packing import granted_device
from bench_runner.launch.slurm.submit import check_cluster
from bench_runner.launch.task import in_groups, tasks_of
from bench_runner.launch.tuning import Candidate, Limits, Rival, Tuner, Tuning
from bench_runner.report.progress import Progress
from bench_runner.report.terminal import make_console, say
from bench_runner.report.tuning import print_tuning
from bench_runner.results.store import Store
from bench_runner.results.sweep import Sweep
from bench_runner.results.table import Row

_GPU_SETTINGS = {"precision": "fp32,tf32,amp_fp16,amp_bf16", "optimize": "default,channels_last,compile"}
_CPU_SETTINGS = {"optimize": "default,channels_last"}
_CHUNK_STEPS = {"classification": 32, "segmentation": 32, "separation": 1024, "generic": 1}
_MOST_STEPS = 4096
# A model that fails at every size up to these is not failing for too small an input.
_ENOUGH_BATCH = 64
_ENOUGH_CHUNK = {"classification": 1024, "segmentation": 1024, "separation": 2**17, "generic": 4096}


@dataclass(frozen=True)
class _Search:
    """All that a search needs, so that it can be sent to a compute node."""

    experiments: list[Experiment]
    key: str
    step: int
    least: int
    most: int
    surely_enough: int
    limits: Limits


def run(arguments: Namespace) -> int:
    plan = _plan(arguments, {})
    typed = {line.partition("=")[0].partition(".")[0] for line in arguments.overrides}
    if not typed & {*SETTING, "sweep"}:
        plan = _plan(arguments, _GPU_SETTINGS if sweeps.runs_on_gpu(plan.options) else _CPU_SETTINGS)
    config, key = Config.model_validate(plan.options), arguments.over
    step = arguments.step or (1 if key == "batch_size" else _CHUNK_STEPS[config.model.task_name])
    least = -(-_typed_size(arguments, config) // step)
    most = (arguments.max_size or _MOST_STEPS * step) // step
    if most < least:
        raise UsageError(f"--max-size is below the smallest {key} to try, {least * step}.")
    enough = (_ENOUGH_BATCH if key == "batch_size" else _ENOUGH_CHUNK[config.model.task_name]) // step
    limits = Limits(arguments.max_memory, arguments.max_latency)
    search = _Search(plan.experiments, key, step, least, most, enough, limits)
    store, configs = Store(config.output_dir), [experiment.config for experiment in plan.experiments]
    check_and_fetch(store, configs)
    if sweeps.is_on_slurm(plan.options):
        check_cluster(store)
        search = replace(search, experiments=sweeps.freeze(store, plan.experiments, Progress(sys.stderr, store).note))
        return attach.run_as_job(
            store, configs, arguments.command_line, lambda sweep: partial(_tune_in_job, store, sweep, search)
        )
    with local.machine(configs) as devices, sweeps.new_sweep(store, [], config.name, arguments.command_line) as sweep:
        tuning = _tune(store, sweep, search, devices)
    return _conclude(store, search, tuning)


def _tune_in_job(store: Store, sweep: Sweep, search: _Search) -> int:
    configs = [experiment.config for experiment in search.experiments]
    with local.machine(configs, granted_device(configs[0])) as devices:
        tuning = _tune(store, sweep, search, devices)
    return _conclude(store, search, tuning)


def _tune(store: Store, sweep: Sweep, search: _Search, devices: Devices) -> Tuning:
    experiments, key, step, limits = search.experiments, search.key, search.step, search.limits
    with (
        Progress(sys.stderr, store) as progress,
        avoiding_busy_gpus(devices, [experiments[0].config], progress.note) as devices,
        growing(store, sweep, devices, progress) as measure,
    ):
        # A machine that runs out of memory takes other programs with it.
        if devices.resolve(experiments[0].config["device"]) == "cpu" and not limits.memory_bytes:
            limits = Limits(_free_host_bytes() // 4, limits.latency_s)
            progress.note(f"Without --max-memory, the limit on a CPU is {units.size(limits.memory_bytes or 0)}.")

        def probe(candidate: Candidate, size: int, rival: Rival | None) -> Row:
            own = tree.copy(experiments[candidate.index].config) | {key: size * step}
            if rival is None:
                own["baseline"]["enabled"] = own["verify"]["enabled"] = False
                own["timing"]["processes"] = 1
            else:
                own["baseline"] |= _as_baseline(experiments[rival.candidate.index]) | {key: rival.size * step}
            return measure(Experiment(signature(own), own))[0]

        names = [setting_label(experiment.config, with_keys=False) for experiment in experiments]
        return Tuner(names, probe, limits, search.least, search.most, search.surely_enough).run()


def _free_host_bytes() -> int:
    free, of_the_job = psutil.virtual_memory().available, scheduler.own_memory_bytes()
    return min(free, of_the_job or free)


def _conclude(store: Store, search: _Search, tuning: Tuning) -> int:
    refresh_parquet(store)
    say(make_console(sys.stderr))
    print_tuning(make_console(sys.stdout), tuning, search.key, search.step, search.most, store)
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
    if plan.options["world_size"] > 1:
        raise UsageError("tune finds what fits on one device. Drop world_size, and multiply the batch size by it.")
    if plan.options["dry_run"]:
        raise UsageError("tune chooses each probe by the last one's result, so it has no dry run.")
    if len(in_groups(tasks_of(plan.experiments))) > 1:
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
