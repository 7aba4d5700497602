"""Compiles a module for a range of shapes while its program is built, so that no later call compiles."""

from dataclasses import replace

from torch._dynamo.utils import counters

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.workload import Call, Workload
from bench_runner.portable.any_size import CompiledForRange
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import Unsupported

MOST_COMPILES = 8


def warm_up(forward: CompiledForRange, workload: Workload, cache: ArtifactCache, name: str) -> list[Call]:
    """Returns the calls that made it compile. Only a job's first process tries a call of every shape."""
    by_shapes = {repr(call.shapes): call for call in (workload.example, *workload.calls)}
    # A graph for a size of 1 holds for no other, and one for large sizes often holds for small ones.
    calls = sorted(by_shapes.values(), key=lambda call: (sum(shape.count(1) for shape in call.shapes), -call.size))
    known = cache.find(name)
    if known:
        calls = [calls[place] for place in known.facts["places"]]
    places = []
    for place, call in enumerate(calls):
        graphs = counters["stats"]["unique_graphs"]
        forward.compile_for(*call.cloned().tensors)
        if counters["stats"]["unique_graphs"] > graphs:
            places.append(place)
        if len(places) > MOST_COMPILES:
            raise Unsupported(
                f"torch.compile compiles this model anew for more than {MOST_COMPILES} of the calls' shapes. "
                "TORCH_LOGS=recompiles says why."
            )
    cache.get(name, lambda _: {"places": places})
    return [calls[place] for place in places]


def compiled_range(workload: Workload) -> ShapeRange:
    """Returns the workload's range, but for the sizes of 1 that no real call has. Each needs a graph of its own."""
    shapes = workload.shapes
    sizes = [found for call in workload.calls if (found := shapes.sizes_in(call.shapes))]
    for name, (least, most) in shapes.bounds.items():
        if least < 2 and all(found[name] > 1 for found in sizes):
            shapes = shapes.with_bounds(name, 2, most)
    names = [name for name, (least, most) in shapes.bounds.items() if least == 1 < most]
    seen = sorted({tuple(found[name] == 1 for name in names) for found in sizes})
    if len(seen) == 2 ** len(names):
        return shapes
    ones = "".join(f"{name} == 1, " for name in names)
    return replace(shapes, conditions=(*shapes.conditions, f"({ones}) in {seen}"))
