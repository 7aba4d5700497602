"""Joins the layers that a model repeats, such as those of a transformer's blocks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from bench_runner.profiling.profile import Bound, Layer


def time_of(layer: Layer) -> float:
    return layer.forward_s + layer.backward_s


def grouped_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Returns one layer for each set that does the same work under names that differ only in their numbers.

    Its times and work are their sums, and its name is like `blocks.{0-11}.mlp`. The costliest comes first.
    """
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        pattern = tuple(None if part.isdecimal() else part for part in layer.name.split("."))
        groups[layer.module, pattern, layer.kind, layer.dtype, _rounded(layer.flops), _rounded(layer.bytes)].append(
            layer
        )
    return sorted(map(_joined, groups.values()), key=time_of, reverse=True)


def _rounded(amount: float | None) -> str | None:
    if amount is None:
        return None
    return f"{amount:.3g}"


def _joined(layers: list[Layer]) -> Layer:
    if len(layers) == 1:
        return layers[0]
    parts_by_position = zip(*(layer.name.split(".") for layer in layers), strict=True)
    return replace(
        layers[0],
        name=".".join(map(_joined_part, parts_by_position)),
        calls=sum(layer.calls for layer in layers),
        forward_s=sum(layer.forward_s for layer in layers),
        backward_s=sum(layer.backward_s for layer in layers),
        python_s=sum(layer.python_s for layer in layers),
        flops=_total([layer.flops for layer in layers]),
        bytes=_total([layer.bytes for layer in layers]),
        compute_share=_mean_over_time(layers, lambda layer: layer.compute_share),
        bandwidth_share=_mean_over_time(layers, lambda layer: layer.bandwidth_share),
        bound=_main_bound(layers),
    )


def _joined_part(parts: Sequence[str]) -> str:
    """Returns the part of a name that all layers have, or their numbers there, as `{0-3,6}`."""
    if len(set(parts)) == 1:
        return parts[0]
    runs: list[list[int]] = []
    for number in sorted(set(map(int, parts))):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return "{" + ",".join("-".join(map(str, run)) for run in runs) + "}"


def _total(amounts: list[float | None]) -> float | None:
    if None in amounts:
        return None
    return sum(amount or 0 for amount in amounts)


def _mean_over_time(layers: list[Layer], share_of: Callable[[Layer], float | None]) -> float | None:
    time_s = sum(map(time_of, layers))
    if not time_s or any(share_of(layer) is None for layer in layers):
        return None
    return sum((share_of(layer) or 0) * time_of(layer) for layer in layers) / time_s


def _main_bound(layers: list[Layer]) -> Bound | None:
    """Returns the bound of most of the layers' time."""
    times_s: dict[Bound | None, float] = defaultdict(float)
    for layer in layers:
        times_s[layer.bound] += time_of(layer)
    return max(times_s, key=times_s.__getitem__)
