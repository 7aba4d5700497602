"""Profiles a few steps: a trace, and the operators and modules that take the most time and memory."""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn, profiler

from bench_runner.devices.device import Device
from bench_runner.models.module_marks import MODULE, marked_modules
from bench_runner.protocol import Costs, TimeSpent

_TOP = 15
_ALLOCATORS = ("aten::empty", "aten::new_empty", "aten::resize_")
_NO_OPERATORS = ("[memory]", "ProfilerStep", "Optimizer.", "autograd::engine", "enumerate(DataLoader)")


def profile_steps(
    take: Callable[[int], object], steps: int, model: nn.Module | None, device: Device, trace: Path | None
) -> Costs:
    """Returns what each operator and module costs in one step. On a GPU that is kernel time and the card's memory."""
    on_gpu = device.profiler_activity is not None
    activities = [profiler.ProfilerActivity.CPU]
    if device.profiler_activity:
        activities.append(device.profiler_activity)
    with (
        marked_modules(model),
        profiler.profile(activities=activities, profile_memory=True, record_shapes=trace is not None) as profile,
    ):
        take(steps)
    if trace:
        profile.export_chrome_trace(str(trace))

    operators: dict[str, Counter[str]] = defaultdict(Counter)
    modules: dict[str, Counter[str]] = defaultdict(Counter)
    for event in profile.events() or ():
        if event.device_type.name != "CPU" or event.name.startswith(_NO_OPERATORS):
            continue
        if on_gpu:
            microseconds = event.self_device_time_total
            allocated = max(0, event.self_device_memory_usage)
        else:
            microseconds = event.self_cpu_time_total
            allocated = max(0, event.self_cpu_memory_usage)
        is_module = event.name.startswith(MODULE)
        if not is_module:
            operators[_name_of(event)].update(calls=1, time=microseconds)
            operators[_name_of(_requesting_operator(event))].update(allocated=allocated)
        module = _nearest_module(event)
        if module:
            modules[module].update(calls=int(is_module), time=microseconds, allocated=allocated)
    return {"operator": _per_step(operators, steps), "module": _per_step(modules, steps)}


def _name_of(event: Any) -> str:
    """Returns an operator's name, without a compiled graph's hash, which any edit of the model changes."""
    if "Call CompiledFxGraph" in event.name:
        return "CompiledFxGraph"
    return str(event.name)


def _requesting_operator(event: Any) -> Any:
    """The operator that memory was allocated for, which is seldom the one that allocated it."""
    while event.name.startswith(_ALLOCATORS) and event.cpu_parent and event.cpu_parent.name.startswith("aten::"):
        event = event.cpu_parent
    return event


def _nearest_module(event: Any) -> str | None:
    while event is not None and not event.name.startswith(MODULE):
        event = event.cpu_parent
    return event and event.name.removeprefix(MODULE)


def _per_step(sums: dict[str, Counter[str]], steps: int) -> dict[str, TimeSpent]:
    return {
        name: TimeSpent(
            calls=total["calls"] / steps,
            time_s=total["time"] / steps / 1e6,
            allocated_bytes=total["allocated"] // steps,
        )
        for name, total in sums.items()
    }


def leaders(costs: Costs) -> dict[str, Any]:
    """Returns the columns of the costliest operators and modules."""
    return {"top_operators": _top(costs["operator"]), "top_modules": _top(costs["module"])}


def _top(spent: dict[str, TimeSpent]) -> list[dict[str, Any]] | None:
    """The leaders by time and those by memory, with the slowest first."""
    by_time = sorted(spent, key=lambda name: -spent[name]["time_s"])
    by_memory = sorted(spent, key=lambda name: -spent[name]["allocated_bytes"])
    leading = {*by_time[:_TOP], *by_memory[:_TOP]}
    total_s = sum(cost["time_s"] for cost in spent.values())
    shares = {name: spent[name]["time_s"] / total_s if total_s else None for name in by_time if name in leading}
    return [{"name": name, **spent[name], "share": share} for name, share in shares.items()] or None
