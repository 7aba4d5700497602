"""Turns the profile of one step into its allocations: each block, what made it, and how long it lived."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C._profiler import _EventType

from bench_runner.core.memory_parts import BACKWARD, OUTSIDE, UPDATE, Block, Part
from bench_runner.devices.device import STEP_BEGINS, MemoryWatch
from bench_runner.memory.owners import GRADIENT
from bench_runner.models.module_marks import MODULE
from bench_runner.protocol import Allocations

Owned = Mapping[int, tuple[Part, int]]
_ALLOCATORS = ("aten::empty", "aten::new_empty", "aten::resize_", "aten::zeros")


@dataclass(frozen=True)
class _Where:
    module: str = OUTSIDE
    operator: str = ""  # the outermost
    call: int = 0  # how often that module had called that operator before
    inner: str = ""  # the innermost that does more than allocate


def allocations_of(
    watch: MemoryWatch, device: torch.device, before: Owned, after: Owned, weight_bytes: int
) -> Allocations:
    """`before` and `after` are the blocks whose owners are known. `weight_bytes` is the size of the model."""
    calls = Counter[tuple[str, str]]()
    events = iter(sorted(_walk(watch.events, _Where(), device, calls), key=lambda event: event[0]))
    older = {} if device.type == "cpu" else {address: size for address, (_, size) in before.items()}
    for _, address, size, _ in events:
        if address is None:
            break
        if size > 0:
            older[address] = size
        else:
            older.pop(address, None)
    held = Counter[Part]()
    for address, size in older.items():
        held[before.get(address, ("other",))[0]] += size
    # A traced or quantized program keeps its weights where Python does not see them.
    unknown = (watch.before_step_bytes or 0) - held.total() + held["other"]
    hidden = max(0, min(unknown, weight_bytes - held["weights"]))
    held["weights"], held["other"] = held["weights"] + hidden, unknown - hidden
    blocks = _blocks(list(events), before, after)
    return {"held": dict(held), "blocks": blocks, "calls": [(*site, count) for site, count in calls.items()]}


def _blocks(events: Sequence[tuple[int, Any, int, _Where]], before: Owned, after: Owned) -> list[Block]:
    blocks: list[Block] = []
    live: dict[int, tuple[int, _Where]] = {}
    for moment, (_, address, size, where) in enumerate(events):
        site = (where.module, where.operator, where.call, where.inner)
        if size > 0:
            live[address] = len(blocks), where
            blocks.append(Block(*site, "workspace" if where.module == UPDATE else "activations", size, moment, None))
        elif address not in live:
            if size:  # An older block is freed.
                blocks.append(Block(*site, before.get(address, ("other",))[0], size, moment, None))
        elif size:
            place, made = live.pop(address)
            is_scratch = where.operator and (made.module, made.operator, made.call) == site[:3]
            blocks[place] = blocks[place]._replace(part="workspace" if is_scratch else blocks[place].part, end=moment)
        else:
            blocks[live[address][0]] = blocks[live[address][0]]._replace(part="gradients")
    for address in live.keys() & after.keys():
        blocks[live[address][0]] = blocks[live[address][0]]._replace(part=after[address][0])
    return blocks


def _walk(
    events: Sequence[Any], where: _Where, device: torch.device, calls: Counter[tuple[str, str]]
) -> Iterator[tuple[int, int | None, int, _Where]]:
    """Each with its time, address and bytes. The step's start has no address, and a gradient's mark no bytes."""
    for event in events:
        if event.tag == _EventType.Allocation:
            if (fields := event.extra_fields).device == device and fields.alloc_size:
                yield event.start_time_ns, fields.ptr, fields.alloc_size, where
        elif (name := event.name) == STEP_BEGINS:
            yield event.start_time_ns, None, 0, where
        elif name.startswith(GRADIENT):
            yield event.start_time_ns, int(name.removeprefix(GRADIENT)), 0, where
        else:
            inside = _entering(where, name, calls)
            yield from _walk(event.children, inside, device, calls)


def _entering(where: _Where, name: str, calls: Counter[tuple[str, str]]) -> _Where:
    if name.startswith(MODULE):
        return _Where(name.removeprefix(MODULE))
    if where.operator:
        return where if name.startswith(_ALLOCATORS) else replace(where, inner=name)
    if name.startswith(("autograd::engine", "Optimizer.step")):
        return _Where(UPDATE if name.startswith("Optimizer") else BACKWARD)
    if not name.startswith("aten::"):
        return where
    calls[where.module, name] += 1
    return _Where(where.module, name, calls[where.module, name] - 1)
