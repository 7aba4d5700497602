"""How long a task will take: what it took last time, or else a guess from its settings."""

from bench_runner.config.config import Config
from bench_runner.config.keys import builtin_keys
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.devices.spec import DeviceKind
from bench_runner.status import Status
from bench_runner.store.rows import signature_rows
from bench_runner.store.settings import ran_on
from bench_runner.store.store import Store
from bench_runner.store.task import Task

# Guesses, for a model that nothing is known of.
_PROCESS_S = 0.3
_GPU_PROCESS_S = 3.0
_STEP_S = 0.05
_COMPILE_S = 120.0
_QUANTIZE_S = 240.0
_PROCESSES = 5

_EFFORT_KEYS = {*builtin_keys().having(Role.CARE), "baseline"} - {"timeout_s"}


def estimate_s(store: Store, task: Task, device: DeviceKind) -> float:
    """The task's seconds. An earlier run counts if it had the same kind of device and the same effort."""
    experiment = task.experiment
    known = {
        row["benchmark"]: row["elapsed_s"]
        for row in signature_rows(store, experiment.signature)
        if row["status"] == Status.OK
        and ran_on(row) == device
        and all(tree.get(row["config"], key) == tree.get(experiment.plain, key) for key in _EFFORT_KEYS)
    }
    return sum(known.get(benchmark) or _guess_s(experiment.config, device) for benchmark in task.benchmarks)


def _guess_s(config: Config, device: DeviceKind) -> float:
    timing = config.timing
    baseline = config.baseline.setting
    processes = _PROCESSES if timing.processes == "auto" else timing.processes
    steps_s = timing.budget_s if timing.iterations == "auto" else processes * timing.iterations * _STEP_S
    process_s = _GPU_PROCESS_S if device.is_accelerator else _PROCESS_S
    seconds = (processes + 1) * process_s + steps_s
    differs = (config.precision, config.optimize) != (baseline.precision, baseline.optimize) or config.may_be_variant
    if config.baseline.enabled and differs:
        seconds *= 3
    if config.optimize.is_compiled:
        seconds += _COMPILE_S
    if config.precision.quantize:
        seconds += _QUANTIZE_S
    return min(seconds, config.timeout_s or seconds)
