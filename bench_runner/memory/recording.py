"""Turns the profile of one step into its allocations: each block, what made it, and how long it lived."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType

from bench_runner.core.memory_parts import BACKWARD, OUTSIDE, UPDATE, Block, Part
from bench_runner.devices.device import STEP_BEGINS, MemoryWatch
from bench_runner.memory.owners import GRADIENT
from bench_runner.models.module_marks import MODULE
from bench_runner.protocol import Allocations

Owned = Mapping[int, tuple[Part, int]]  # the part and the size of blocks, by address
_ALLOCATORS = ("aten::empty", "aten::new_empty", "aten::resize_", "aten::zeros")


@dataclass(frozen=True)
class _Where:
    """The place in a step at which something happens."""

    module: str = OUTSIDE
    operator: str = ""  # the outermost
    call: int = 0  # how often that module had called that operator before
    inner: str = ""  # the innermost that does more than allocate

    def is_same_call(self, other: "_Where") -> bool:
        return (self.module, self.operator, self.call) == (other.module, other.operator, other.call)

    def new_block(self, part: Part, size: int, moment: int) -> Block:
        return Block(
            module=self.module,
            operator=self.operator,
            call=self.call,
            inner=self.inner,
            part=part,
            bytes=size,
            begin=moment,
            end=None,
        )


class _Kind(Enum):
    ALLOCATION = auto()
    FREE = auto()
    GRADIENT = auto()  # The block at that address has become a weight's gradient.
    STEP_BEGINS = auto()


class _Event(NamedTuple):
    time_ns: int
    kind: _Kind
    where: _Where
    address: int = 0
    size: int = 0  # negative for a free


def allocations_of(
    watch: MemoryWatch, device: torch.device, before: Owned, after: Owned, weight_bytes: int
) -> Allocations:
    """Returns the allocations of the step that was watched.

    `before` and `after` are the blocks whose owners are known at those times. `weight_bytes` is the size of the model.
    """
    calls = Counter[tuple[str, str]]()
    events = sorted(_walk(watch.events, _Where(), device, calls), key=lambda event: event.time_ns)
    start = next((index for index, event in enumerate(events) if event.kind is _Kind.STEP_BEGINS), len(events))
    held = _held_before(events[:start], before, device)
    # A traced or quantized program keeps its weights where Python does not see them.
    unknown_bytes = (watch.before_step_bytes or 0) - held.total() + held["other"]
    hidden_weight_bytes = max(0, min(unknown_bytes, weight_bytes - held["weights"]))
    held["weights"] += hidden_weight_bytes
    held["other"] = unknown_bytes - hidden_weight_bytes
    return {
        "held": dict(held),
        "blocks": _blocks(events[start + 1 :], before, after),
        "calls": [(module, operator, count) for (module, operator), count in calls.items()],
    }


def _held_before(earlier_events: Sequence[_Event], before: Owned, device: torch.device) -> Counter[Part]:
    """Returns the bytes of each part when the step begins. On a CPU, the profile has every block that counts."""
    sizes = {}
    if device.type != "cpu":
        sizes = {address: size for address, (_, size) in before.items()}
    for event in earlier_events:
        if event.kind is _Kind.ALLOCATION:
            sizes[event.address] = event.size
        else:
            sizes.pop(event.address, None)
    held = Counter[Part]()
    for address, size in sizes.items():
        held[_part_at(address, before)] += size
    return held


def _blocks(events: Sequence[_Event], before: Owned, after: Owned) -> list[Block]:
    """Pairs the step's allocations with their frees, and tells what each block is for."""
    blocks: list[Block] = []
    live: dict[int, tuple[int, _Where]] = {}  # by address: the block's index, and where it was made
    for moment, event in enumerate(events):
        where = event.where
        if event.kind is _Kind.ALLOCATION:
            live[event.address] = (len(blocks), where)
            part: Part = "workspace" if where.module == UPDATE else "activations"
            blocks.append(where.new_block(part, event.size, moment))
        elif event.kind is _Kind.FREE and event.address in live:
            index, made_at = live.pop(event.address)
            blocks[index] = blocks[index]._replace(end=moment)
            if where.operator and where.is_same_call(made_at):
                blocks[index] = blocks[index]._replace(part="workspace")
        elif event.kind is _Kind.FREE:  # of a block that is older than the step
            blocks.append(where.new_block(_part_at(event.address, before), event.size, moment))
        elif event.kind is _Kind.GRADIENT and event.address in live:
            index, _ = live[event.address]
            blocks[index] = blocks[index]._replace(part="gradients")
    for address in live.keys() & after.keys():
        index, _ = live[address]
        blocks[index] = blocks[index]._replace(part=_part_at(address, after))
    return blocks


def _part_at(address: int, owned: Owned) -> Part:
    if address not in owned:
        return "other"
    part, _ = owned[address]
    return part


def _walk(
    profiled: Sequence[Any], where: _Where, device: torch.device, calls: Counter[tuple[str, str]]
) -> Iterator[_Event]:
    """Yields the events in a tree of the profiler's, and counts each module's calls of each operator."""
    for node in profiled:
        if node.tag == _EventType.Allocation:
            fields = node.extra_fields
            if fields.device == device and fields.alloc_size:
                kind = _Kind.ALLOCATION if fields.alloc_size > 0 else _Kind.FREE
                yield _Event(node.start_time_ns, kind, where, fields.ptr, fields.alloc_size)
            continue
        name = node.name
        if name == STEP_BEGINS:
            yield _Event(node.start_time_ns, _Kind.STEP_BEGINS, where)
        elif name.startswith(GRADIENT):
            yield _Event(node.start_time_ns, _Kind.GRADIENT, where, int(name.removeprefix(GRADIENT)))
        else:
            yield from _walk(node.children, _entering(where, name, calls), device, calls)


def _entering(where: _Where, name: str, calls: Counter[tuple[str, str]]) -> _Where:
    """Returns the place inside the profiled range of that name."""
    if name.startswith(MODULE):
        return _Where(name.removeprefix(MODULE))
    if where.operator:
        if name.startswith(_ALLOCATORS):
            return where
        return replace(where, inner=name)
    if name.startswith("autograd::engine"):
        return _Where(BACKWARD)
    if name.startswith("Optimizer.step"):
        return _Where(UPDATE)
    if not name.startswith("aten::"):
        return where
    calls[where.module, name] += 1
    return _Where(where.module, name, calls[where.module, name] - 1)
