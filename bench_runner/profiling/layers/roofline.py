"""Compares each layer with its device's ceilings, and says what bounds it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from bench_runner.profiling.layers.ceilings import CeilingsError, DeviceRates, measure_rates
from bench_runner.profiling.layers.costs import COMPILED, WAITING, Cost, Observed, Runtime, parse_observed
from bench_runner.profiling.layers.mean_step import mean_step
from bench_runner.profiling.profile import Bound, Ceilings, Layer, ModuleProfile, Phase

_DEFAULT_DTYPE = "float32"
_LEAST_DEVICE_SHARE = 0.02  # of the kernels' time, for a device to be measured
_MOST_UNKNOWN_SHARE = 0.1  # of the models' time, for their utilisation to be given
_TOLERANCE = 1.1  # by which noise may lift a layer above a ceiling
_TOO_SLOW_FOR_MEMORY = 4  # times what the kernel's bytes take at worst
# A CPU's kernel that is this short, and this far below both ceilings, spends its time on being called.
_SHORT_KERNEL_S = {"product": 50e-6, "light": 10e-6}
_FAR_BELOW = 0.25
_NOWHERE_NEAR = 0.02  # of a ceiling. Even random numbers and exponentials move their bytes faster.
_SLOW_MATMUL = 0.7  # of the ceiling
_MUCH_MATMUL = 0.25  # of the models' time

_Key = TypeVar("_Key")
Measure = Callable[[Runtime, dict[str, list[str]]], dict[str, DeviceRates]]


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    layers: list[Layer] = field(default_factory=list)  # the costliest first
    ceilings: list[Ceilings] = field(default_factory=list)  # the most used first
    utilisation: float | None = None
    notes: list[str] = field(default_factory=list)


def describe_layers(
    observed: list[Any],
    modules: list[ModuleProfile],
    step_phases_s: dict[Phase, float],
    measure: Measure = measure_rates,
) -> LayerReport:
    """Returns the layers of a mean step. `observed` has the result of each rank's `LayerObserver`."""
    ranks = [parse_observed(plain) for plain in observed if plain]
    rank = next((rank for rank in ranks if rank.inspected), None)
    if rank is None or rank.runtime is None:
        obstacle = next((rank.obstacle for rank in ranks if rank.obstacle), "no step could be inspected")
        return LayerReport(notes=[f"There are no figures for layers, since {obstacle}."])
    forward_s = _forward_times_s(modules, step_phases_s[Phase.FORWARD])
    costs = mean_step(rank, forward_s, step_phases_s[Phase.BACKWARD])
    notes = _notes(rank, len(ranks))
    dtypes = _dtypes_by_device(costs)
    try:
        rates = measure(rank.runtime, dtypes)
    except CeilingsError as error:
        rates = {}
        notes.append(f"The device's ceilings could not be measured: {error}")
    notes += _slow_products(costs, rates)
    roofline = _Roofline(rates, dtypes)
    costs = [part for cost in costs for part in roofline.with_calling_apart(cost)]
    by_layer = defaultdict(list)
    for cost in costs:
        if cost.category == "wait":
            cost = replace(cost, module=WAITING, name="", kind="", calls=0, operators=0)
        by_layer[cost.layer].append(cost)
    layers = [roofline.layer(layer_costs) for layer_costs in by_layer.values() if _time_s(layer_costs)]
    layers.sort(key=lambda layer: -layer.forward_s - layer.backward_s)
    working = [cost for cost in costs if cost.category != "wait"]
    utilisation = None
    if rates and _time_s(working):
        uncounted_share = _time_s(cost for cost in working if roofline.is_uncounted(cost)) / _time_s(working)
        if uncounted_share > _MOST_UNKNOWN_SHARE:
            notes.append(
                f"The utilisation is unknown: the work in {uncounted_share:.0%} of the models' time is unseen."
            )
        else:
            utilisation = min(1.0, sum(roofline.arithmetic_s(cost) for cost in working) / _time_s(working))
    ceilings = _ceilings(rates, dtypes, rank.runtime.threads)
    return LayerReport(layers=layers, ceilings=ceilings, utilisation=utilisation, notes=notes)


def _slow_products(costs: list[Cost], rates: dict[str, DeviceRates]) -> list[str]:
    """Returns a note for each type in which the models' matrix products cannot come near the ceiling."""
    notes = []
    for device, measured in rates.items():
        for dtype, matmul in measured.matmul_flops_per_s.items():
            products = [cost for cost in costs if (cost.device, cost.dtype) == (device, dtype)]
            matmul_s = _time_s(cost for cost in products if cost.operator.endswith("mm"))
            peak = measured.flops_per_s[dtype]
            if matmul < _SLOW_MATMUL * peak and matmul_s > _MUCH_MATMUL * _time_s(costs):
                notes.append(
                    f"On this CPU, torch's matrix products reach only {matmul / 1e9:.0f} GFLOP/s in {dtype}, and its "
                    f"convolutions {peak / 1e9:.0f}. Another runtime may multiply faster, which `tune` tries."
                )
    return notes


def _forward_times_s(modules: list[ModuleProfile], forward_s: float) -> dict[str, float]:
    """Returns each module's part of a step's forward time."""
    times_s: dict[str, float] = defaultdict(float)
    total_s = sum(module.time_s for module in modules)
    for module in modules:
        if module.time_s:
            times_s[module.name] += forward_s * module.time_s / total_s
    return times_s


def _notes(rank: Observed, ranks: int) -> list[str]:
    notes = []
    if rank.steps > 1 and all(step.index == 0 for step in rank.inspected):
        notes.append("The layers' times come from the first step, so they include what a layer sets up only once.")
    if any(cost.category == "unseen" for step in rank.inspected for cost in step.costs):
        notes.append("A step runs too many operators to trace them all, so the layers that come late have only times.")
    if ranks > 1:
        notes.append(
            "The layers are those of one process. Its ceilings were measured with its threads while no other one ran, "
            "so processes that share cores, memory or a GPU cannot all reach them."
        )
    return notes


def _dtypes_by_device(costs: list[Cost]) -> dict[str, list[str]]:
    """Returns the devices that matter, each with the types of its products. The most used come first."""
    kernels = [cost for cost in costs if cost.device.startswith(("cpu", "cuda"))]
    devices = _ranked((cost.device, cost.time_s) for cost in kernels) or ["cpu"]
    dtypes: dict[str, list[str]] = {}
    for device in devices:
        on_device = [cost for cost in kernels if cost.device == device]
        if not dtypes or _time_s(on_device) > _LEAST_DEVICE_SHARE * _time_s(kernels):
            dtypes[device] = _ranked((cost.dtype, cost.flops) for cost in on_device if cost.dtype) or [_DEFAULT_DTYPE]
    return dtypes


def _ceilings(rates: dict[str, DeviceRates], dtypes: dict[str, list[str]], threads: int) -> list[Ceilings]:
    return [
        Ceilings(
            device=device,
            dtype=dtype,
            threads=threads if device == "cpu" else None,
            flops_per_s=measured.flops_per_s[dtype],
            bytes_per_s=measured.bytes_per_s,
            cache_bytes_per_s=measured.cache_bytes_per_s,
        )
        for device, measured in rates.items()
        for dtype in dtypes[device]
        if dtype in measured.flops_per_s
    ]


class _Roofline:
    def __init__(self, rates: dict[str, DeviceRates], dtypes: dict[str, list[str]]) -> None:
        self._rates = rates
        self._dtypes = dtypes

    def layer(self, costs: list[Cost]) -> Layer:
        module, name, kind = costs[0].layer
        time_s = _time_s(costs)
        flops = None
        moved = None
        compute_share = None
        bandwidth_share = None
        note = _why_unknown(costs)
        if note is None:
            flops = sum(cost.flops for cost in costs)
            moved = sum(cost.bytes for cost in costs)
            note = self._why_no_ceiling(costs)
        if note is None:
            compute_share = sum(self.arithmetic_s(cost) for cost in costs) / time_s
            bandwidth_share, note = self._bandwidth_share(costs)
            if compute_share > _TOLERANCE:
                note = "It beats the ceiling, as a kernel does that saves operations, such as Winograd's."
            compute_share = min(1.0, compute_share)
        bound = self._bound(costs)
        shares = [share for share in (compute_share, bandwidth_share) if share is not None]
        if bound is not Bound.PYTHON and shares and max(shares) < _NOWHERE_NEAR:
            bound = Bound.NEITHER
            note = "It is far below both ceilings. Its threads may wait for cores, or torch has no fast kernel for it."
        if note is None and bound is Bound.ARITHMETIC and not any(self._is_past_ridge(cost) for cost in costs):
            note = "Its kernels are far slower than its bytes explain, as with random numbers or exponentials."
        return Layer(
            module=module,
            name=name,
            kind=kind,
            forward_s=_time_s(cost for cost in costs if not cost.is_backward),
            backward_s=_time_s(cost for cost in costs if cost.is_backward),
            python_s=_time_s(cost for cost in costs if cost.category == "python"),
            calls=sum(cost.calls for cost in costs),
            operators=sum(cost.operators for cost in costs),
            flops=flops,
            bytes=moved,
            dtype=self._dtype_of(costs),
            compute_share=compute_share,
            bandwidth_share=bandwidth_share,
            bound=bound,
            note=note,
        )

    def with_calling_apart(self, cost: Cost) -> list[Cost]:
        """Splits a short kernel's time into that of its work, and the fixed cost of its calls, which is Python's."""
        is_short = cost.time_s < cost.launches * _SHORT_KERNEL_S.get(cost.category, 0.0)
        if not is_short or self.is_uncounted(cost) or cost.device not in self._rates:
            return [cost]
        work_s = max(self.arithmetic_s(cost), cost.bytes / self._rates[cost.device].bytes_per_s)
        if work_s >= _FAR_BELOW * cost.time_s:
            return [cost]
        calling = replace(cost, category="python", time_s=cost.time_s - work_s, flops=0.0, bytes=0.0)
        return [replace(cost, time_s=work_s), calling]

    def is_uncounted(self, cost: Cost) -> bool:
        return cost.category in ("unknown", "unseen", "wait") or (
            cost.category == "product" and self._peak(cost) is None
        )

    def arithmetic_s(self, cost: Cost) -> float:
        """Returns the time that the operations take at the ceiling, or 0 if there is none."""
        peak = self._peak(cost)
        return cost.flops / peak if peak else 0.0

    def _peak(self, cost: Cost) -> float | None:
        if cost.device not in self._rates:
            return None
        return self._rates[cost.device].flops_per_s.get(cost.dtype or self._dtypes[cost.device][0])

    def _dtype_of(self, costs: list[Cost]) -> str:
        used = _ranked((cost.dtype, cost.flops) for cost in costs if cost.dtype)
        return (used or next(iter(self._dtypes.values())))[0]

    def _why_no_ceiling(self, costs: list[Cost]) -> str | None:
        if not self._rates:
            return "The ceilings could not be measured."
        for cost in costs:
            if self.is_uncounted(cost):
                return f"No ceiling was measured for {cost.dtype} on {cost.device}."
        return None

    def _bandwidth_share(self, costs: list[Cost]) -> tuple[float, str | None]:
        measured = [(cost.bytes, self._rates[cost.device]) for cost in costs if cost.device in self._rates]
        share = sum(moved / rates.bytes_per_s for moved, rates in measured) / _time_s(costs)
        if share <= _TOLERANCE:
            return min(1.0, share), None
        share = sum(moved / rates.cache_bytes_per_s for moved, rates in measured) / _time_s(costs)
        return min(1.0, share), "It is faster than main memory, so its share is of the cache's bandwidth."

    def _bound(self, costs: list[Cost]) -> Bound | None:
        """Python, if most of the time lies outside kernels. Else what bounds the kernels that take the most time."""
        if _time_s(cost for cost in costs if cost.category == "python") > _time_s(costs) / 2:
            return Bound.PYTHON
        return _ranked((self._kernel_bound(cost), cost.time_s) for cost in costs if cost.category != "python")[0]

    def _kernel_bound(self, cost: Cost) -> Bound | None:
        if self.is_uncounted(cost) or cost.device not in self._rates:
            return None
        if self._is_past_ridge(cost):
            return Bound.ARITHMETIC
        # A random number or an exponential counts as one operation, but takes a CPU many.
        slowest_memory_s = cost.bytes / self._rates[cost.device].new_bytes_per_s
        if cost.flops and cost.device == "cpu" and cost.time_s > _TOO_SLOW_FOR_MEMORY * slowest_memory_s:
            return Bound.ARITHMETIC
        return Bound.MEMORY

    def _is_past_ridge(self, cost: Cost) -> bool:
        """Returns whether the operations take longer than the bytes, each at its ceiling."""
        rates = self._rates.get(cost.device)
        if rates is None:
            return False
        memory_s = cost.bytes / rates.bytes_per_s
        if memory_s > _TOLERANCE * cost.time_s:
            memory_s = cost.bytes / rates.cache_bytes_per_s
        return self.arithmetic_s(cost) > memory_s


def _why_unknown(costs: list[Cost]) -> str | None:
    operators = sorted({cost.operator for cost in costs if cost.category == "unknown"})
    if costs[0].module == WAITING:
        return "It is the exchange of gradients and buffers, and the wait for slower ranks."
    if COMPILED in operators:
        return "It runs compiled code, whose layers and operations cannot be seen."
    if operators:
        return f"The work of {', '.join(operators)} is unknown."
    if any(cost.category == "unseen" for cost in costs):
        return "Its operators were not traced."
    return None


def _ranked(amounts: Iterable[tuple[_Key, float]]) -> list[_Key]:
    """Returns the keys, by the sum of their amounts, the largest first."""
    sums: dict[_Key, float] = defaultdict(float)
    for key, amount in amounts:
        sums[key] += amount
    return sorted(sums, key=lambda key: -sums[key])


def _time_s(costs: Iterable[Cost]) -> float:
    return sum(cost.time_s for cost in costs)
