"""How long a task will take: what it took last time, or else a guess from its settings."""

from bench_runner.experiment import keys, tree
from bench_runner.experiment.tree import Tree
from bench_runner.launch.task import Task
from bench_runner.results.store import Store
from bench_runner.results.table import signature_rows
from bench_runner.status import Status

# Guesses, for a model that nothing is known of.
_PROCESS_S = {"cpu": 0.3, "cuda": 3.0}
_STEP_S, _COMPILE_S, _PROCESSES = 0.05, 120.0, 5
_EFFORT = {*keys.EFFORT, "baseline"} - {"timeout_s"}


def estimate_s(store: Store, task: Task, device: str) -> float:
    """`device` is `cpu` or `cuda`."""
    config = task.experiment.config
    known = {
        row["benchmark"]: row["elapsed_s"]
        for row in signature_rows(store, task.experiment.signature)
        if row["status"] == Status.OK
        and row["device"].startswith(device)
        and all(tree.get(row["config"], key) == tree.get(config, key) for key in _EFFORT)
    }
    return sum(known.get(benchmark) or _guess_s(config, device) for benchmark in task.benchmarks)


def _guess_s(config: Tree, device: str) -> float:
    timing, baseline = config["timing"], config["baseline"]
    processes = _PROCESSES if timing["processes"] == "auto" else timing["processes"]
    steps_s = timing["budget_s"] if timing["iterations"] == "auto" else processes * timing["iterations"] * _STEP_S
    seconds = (processes + 1) * _PROCESS_S[device] + steps_s
    if baseline["enabled"] and any(config[key] != baseline["resolved"][key] for key in ("precision", "optimize")):
        seconds *= 3
    if config["optimize"]["mode"] in ("compile", "aot"):
        seconds += _COMPILE_S
    return float(min(seconds, config["timeout_s"] or seconds))
