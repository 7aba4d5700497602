"""Sums up what the memory holds at a step's peak: by part, and the activations by module."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.core.memory_parts import BACKWARD, OUTSIDE, PARTS, Block, Part
from bench_runner.models.module_marks import label_of, name_in_label
from bench_runner.protocol import Allocations

_MOST_MODULES = 12

ModulePath = tuple[str, ...]  # the parts of a module's dotted name


def breakdown_columns(allocations: Allocations, peak_bytes: int, model: nn.Module | None) -> Figures:
    """Returns the columns `memory_parts`, `activations_by_module` and `peak_at`."""
    live = _live_at_peak(allocations["blocks"])
    parts = Counter[Part](allocations["held"])
    activations = Counter[str]()
    for block in live:
        parts[block.part] += block.bytes
        if block.part == "activations":
            activations[block.module] += block.bytes
    parts["other"] += peak_bytes - parts.total()  # what the profiler does not see, such as a CUDA graph's pool
    return {
        "memory_parts": {part: parts[part] for part in PARTS if parts[part]},
        "activations_by_module": _by_branch(_positive(activations), model) or None,
        "peak_at": _place_of(live[-1]) if live else None,
    }


def _live_at_peak(blocks: Sequence[Block]) -> list[Block]:
    changes = [(-1, 0)]  # The peak may be before the step's first allocation.
    changes += [(block.begin, block.bytes) for block in blocks]
    changes += [(block.end, -block.bytes) for block in blocks if block.end is not None]
    changes.sort()
    levels = list(accumulate(size for _, size in changes))
    moment, _ = changes[levels.index(max(levels))]
    return [block for block in blocks if block.begin <= moment and (block.end is None or moment < block.end)]


def _place_of(block: Block) -> str:
    operator = block.operator.removeprefix("aten::")
    if operator:
        return f"{operator} in {block.module}"
    return block.module


def _by_branch(bytes_by_label: dict[str, int], model: nn.Module | None) -> dict[str, int]:
    """Returns the bytes of a few branches of the model, and of the phases outside it, the largest first."""
    phases = {name: bytes_by_label[name] for name in (BACKWARD, OUTSIDE) if name in bytes_by_label}
    bytes_by_path = {
        tuple(filter(None, name_in_label(label).split("."))): size
        for label, size in bytes_by_label.items()
        if label not in phases
    }
    modules = dict(model.named_modules(remove_duplicate=False)) if model is not None else {}
    branches = Counter[str]()
    for path, size in _split_into_branches(bytes_by_path).items():
        name = ".".join(path)
        branches[label_of(name, modules[name])] = size
    named = dict(branches.most_common(_MOST_MODULES))
    rest = {f"{len(branches) - len(named)} other modules": branches.total() - sum(named.values())}
    return dict(Counter(_positive(named | rest | phases)).most_common())


def _split_into_branches(bytes_by_path: dict[ModulePath, int]) -> dict[ModulePath, int]:
    """Starts from the whole model, and splits the largest module into its children while the list stays short."""
    if not bytes_by_path:
        return {}
    branches: dict[ModulePath, int] = {(): sum(bytes_by_path.values())}
    settled: set[ModulePath] = set()
    while unsettled := branches.keys() - settled:
        branch = max(sorted(unsettled), key=lambda path: branches[path])
        settled.add(branch)
        children = Counter[ModulePath]()
        for path, size in bytes_by_path.items():
            if path[: len(branch)] == branch:
                children[path[: len(branch) + 1]] += size
        if len(branches) - 1 + len(children) <= _MOST_MODULES or len(branches) == 1:
            del branches[branch]
            branches |= children
    return branches


def _positive(sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size > 0}
