"""Makes the small synthetic call by which `apply` tells that a module computes what the exported one did."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.exporting.synthetic_samples import synthetic_like
from bench_runner.portable.arguments import CallForm
from bench_runner.portable.calling import Argument
from bench_runner.portable.outputs import holds_no_numbers
from bench_runner.portable.probe import Pattern, Probe, excerpts_of

_LENGTHS = (64, 8192)  # that an axis is cut to, if the model takes that: of a text or a picture, and of a sound
_ITEMS = 2
_PATTERN = 1021  # values, after which an input repeats
_TOLERANCE = 2e-4  # for another machine's rounding
_NUDGE = 1e-5  # of the inputs. An output that this moves much, such as a ranking, may move as much on another machine.
_ROOM = 10


def smaller_first(arguments: Sequence[Argument], inputs: Inputs) -> Iterator[Inputs]:
    """Yields the inputs cut to small sizes, then to larger ones, and at last as they are."""
    has_lengths = any(x.dim() < 2 and not x.is_floating_point() for x in inputs)  # which would point past the end
    seen = set()
    for items, length in (*((_ITEMS, length) for length in _LENGTHS if not has_lengths), (_ITEMS, None), (None, None)):
        cut = tuple(_cut(argument, x, items, length) for argument, x in zip(arguments, inputs, strict=True))
        shapes = tuple(x.shape for x in cut)
        if shapes not in seen:
            seen.add(shapes)
            yield cut


def _cut(argument: Argument, x: Tensor, items: int | None, length: int | None) -> Tensor:
    most: dict[int | str, int | None] = {"batch": items, "chunk": length, "size": length}
    ends = map(most.get, argument.axes)
    return x[tuple(map(slice, ends))].clone()


def probe_of(forward: Callable[..., Any], form: CallForm, inputs: Inputs) -> tuple[Probe, Any] | None:
    """Returns a probe of the inputs' shapes, with the model's output for it. None if the model takes no such input."""
    device = inputs[0].device
    probe = Probe(form, patterns_like(inputs), expected={}, tolerances={})
    try:
        output = probe.output_of(forward, device, torch.float32)
    except Exception:
        return None
    if holds_no_numbers(output):
        return None
    expected = excerpts_of(output)
    tolerances = dict.fromkeys(expected, _TOLERANCE)
    if any(x.is_floating_point() for x in inputs):
        nudged = replace(probe, inputs=list(map(_nudged, probe.inputs)))
        for name, excerpt in excerpts_of(nudged.output_of(forward, device, torch.float32)).items():
            if name in expected:
                tolerances[name] = max(_TOLERANCE, _ROOM * excerpt.error(expected[name]))
    return replace(probe, expected=expected, tolerances=tolerances), output


def patterns_like(inputs: Inputs) -> list[Pattern]:
    """Returns synthetic stand-ins for the inputs, which take little room in a file."""
    patterns = []
    for x in synthetic_like(inputs):
        values = x.reshape(-1)
        if x.is_floating_point():
            values = values[:_PATTERN].float()
        elif torch.equal(values[1:], values[:-1]):
            values = values[:1]
        patterns.append(Pattern(tuple(x.shape), values.to("cpu", copy=True)))
    return patterns


def _nudged(pattern: Pattern) -> Pattern:
    values = pattern.values
    if not values.is_floating_point():
        return pattern
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    return Pattern(pattern.shape, values * (1 - _NUDGE * noise))
