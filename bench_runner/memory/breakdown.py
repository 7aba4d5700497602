"""What the memory holds at a step's peak."""

from collections import Counter
from itertools import accumulate

from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.core.memory_parts import BACKWARD, OUTSIDE, PARTS, Block, Part
from bench_runner.models.module_marks import label_of, name_in
from bench_runner.protocol import Allocations

_MOST_MODULES = 12


def breakdown_columns(allocations: Allocations, peak_bytes: int, model: nn.Module | None) -> Figures:
    blocks = allocations["blocks"]
    frees = [(block.end, -block.bytes) for block in blocks if block.end is not None]
    changes = sorted([(-1, 0), *((block.begin, block.bytes) for block in blocks), *frees])
    levels = list(accumulate(size for _, size in changes))
    moment = changes[levels.index(max(levels))][0]
    live = [block for block in blocks if block.begin <= moment and (block.end is None or moment < block.end)]
    parts, modules = Counter[Part](allocations["held"]), Counter[str]()
    for block in live:
        parts[block.part] += block.bytes
        modules[block.module] += block.bytes * (block.part == "activations")
    parts["other"] += peak_bytes - parts.total()  # what the profiler does not see, such as a CUDA graph's pool
    return {
        "memory_parts": {part: parts[part] for part in PARTS if parts[part]},
        "activations_by_module": _in_branches(+modules, model) or None,
        "peak_at": _place_of(live[-1]) if live else None,
    }


def _place_of(block: Block) -> str:
    return f"{block.operator.removeprefix('aten::')} in {block.module}".removeprefix(" in ")


def _in_branches(by_label: Counter[str], model: nn.Module | None) -> dict[str, int]:
    """Splits the largest module into its children for as long as the list stays short. Largest first."""
    phases = {name: by_label.pop(name) for name in (BACKWARD, OUTSIDE) if name in by_label}
    paths = {tuple(filter(None, name_in(label).split("."))): size for label, size in by_label.items()}
    branches: dict[tuple[str, ...], int] = {(): sum(paths.values())} if paths else {}
    settled: set[tuple[str, ...]] = set()
    while unsettled := branches.keys() - settled:
        branch = max(sorted(unsettled), key=branches.__getitem__)
        children = Counter[tuple[str, ...]]()
        for path, size in paths.items():
            children[path[: len(branch) + 1]] += size * (path[: len(branch)] == branch)
        settled.add(branch)
        if len(branches) + len(children := +children) - 1 <= _MOST_MODULES or len(branches) == 1:
            del branches[branch]
            branches |= children
    modules = dict(model.named_modules(remove_duplicate=False)) if model is not None else {}
    sizes = Counter({label_of(name := ".".join(path), modules[name]): size for path, size in branches.items()})
    named = dict(sizes.most_common(_MOST_MODULES))
    rest = {f"{len(sizes) - len(named)} other modules": sizes.total() - sum(named.values())}
    return dict((+Counter(named | rest | phases)).most_common())
