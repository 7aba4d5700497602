"""What torch.compile would fix, and what keeps it from doing so."""

import re
import textwrap
from collections.abc import Iterator

from bench_runner.profiling.findings.observed import GraphBreak
from bench_runner.profiling.findings.process import Process, brief, finding, quoted
from bench_runner.profiling.profile import Finding
from bench_runner.scripts.place import Place

_LEAST_RECOMPILES = 4  # Eval mode, gradients and a last smaller batch each cost one.
_LEAST_REPEATS = 2  # A size that varies costs one, after which it is dynamic.
_LEAST_SHARE = 0.25
_LEAST_PYTHON_PART = 0.5
_LEAST_OPERATORS = 400  # in one call
_LONGEST_OPERATOR_S = 50e-6
_COMPILED_CODE = re.compile(r"torch\._(dynamo|inductor|functorch)|torch\.fx|torchinductor|eval_with_key")
_PLAIN_REASONS = {"generic_jump": "it branches on a tensor's value"}
_FIXES_OF_BREAKS = (
    (r"branch|jump|data.dependent", "Use torch.where or torch.cond in place of the `if` on a tensor."),
    (r"item|tolist|numpy", "Keep the value as a tensor, and read it outside the compiled code."),
    (r"print|logg", "Print or log outside the compiled code."),
    (r"dynamic shape|nonzero", "Multiply by a mask, or use torch.where, so that no shape depends on the data."),
)


def graph_breaks(process: Process) -> Iterator[Finding]:
    default = _compiled_call(process)
    shares: dict[Place, float] = {}
    breaks: dict[Place, GraphBreak] = {}
    for graph_break in process.observed.graph_breaks:
        place = graph_break.place or default
        if place is not None and place not in breaks:
            breaks[place] = graph_break
            shares[place] = _uncompiled_share(process, graph_break.place)
    if not breaks:
        return
    place = max(shares, key=shares.__getitem__)
    reason = _PLAIN_REASONS.get(breaks[place].reason.partition(" ")[0], breaks[place].reason)
    what = f"torch.compile has a graph break at {quoted(process.code(place))}: {reason}."
    others = [brief(other) for other in breaks if other != place]
    if others:
        what += f" It has others at {textwrap.shorten(', '.join(others), 100, placeholder=' ...')}."
    what += " The share is that of these lines, without the fusion that a break prevents."
    fixes = (fix for pattern, fix in _FIXES_OF_BREAKS if re.search(pattern, f"{reason} {process.code(place)}", re.I))
    fix = next(fixes, "Move this out of the compiled code.") + " fullgraph=True makes any further break an error."
    yield finding("graph_break", place, sum(shares.values()), what=what, fix=fix)


def _uncompiled_share(process: Process, place: Place | None) -> float:
    return process.sampled_share(
        sample
        for sample in process.samples
        if Place(sample.stack[0].file, sample.stack[0].line) == place and not _COMPILED_CODE.search(sample.callee or "")
    )


def recompiles(process: Process) -> Iterator[Finding]:
    repeated = [
        function
        for function in process.observed.recompiles
        if function.count >= _LEAST_RECOMPILES or function.repeats >= _LEAST_REPEATS
    ]
    if not repeated:
        return
    function = max(repeated, key=lambda function: sum(duration_s for _, duration_s in function.compiles))
    place = function.place or _compiled_call(process)
    if place is None:
        return
    watched_s = process.profile.watched_s
    compiles = [compiled for function in repeated for compiled in function.compiles]
    after_startup_s = sum(min(duration_s, max(0.0, watched_s - age_s)) for age_s, duration_s in compiles)
    total_s = sum(duration_s for _, duration_s in compiles)
    what = f"torch.compile recompiled `{function.function}` {function.count} times in {total_s:.1f} s"
    what += f", because this check kept failing: {function.reason}."
    fix = "Pass that value as a tensor, or keep it out of the compiled code."
    if re.search(r"size|shape|stride|len\(", function.reason):
        fix = "Compile with dynamic=True, or pad the inputs to a few fixed sizes."
        place = _compiled_call(process) or place
    elif re.search(r"_id\(|obj_id", function.reason):
        fix = "Make that object once, outside the loop, and pass the same one each time."
    yield finding("recompiles", place, after_startup_s / watched_s, what=what, fix=fix)


def _compiled_call(process: Process) -> Place | None:
    """Returns the line that compiles, or else one that calls a compiled module."""
    calls = [site.place for site in process.observed.sites if site.is_compiled]
    return process.find_call(r"torch\.compile\(") or next(iter(calls), None)


def python_bound(process: Process) -> Iterator[Finding]:
    for module in process.profile.modules:
        sites = [site for site in process.observed.sites if site.name == module.name]
        layers = [layer for layer in process.profile.layers if layer.module == module.name]
        part = process.python_part(module.name)
        if not module.method.endswith(("forward", "_step")):  # A method such as `generate` is a whole loop of calls.
            continue
        if part is None or not sites or any(site.is_compiled or site.detects_anomalies for site in sites):
            continue
        step_operators = sum(layer.operators for layer in layers)
        operators = step_operators / max([1.0, *(layer.calls for layer in layers if not layer.name)])
        forward_s = sum(layer.forward_s for layer in layers)
        if operators < _LEAST_OPERATORS or forward_s > _LONGEST_OPERATOR_S * step_operators:
            continue
        share = part * sum(process.site_share(site) for site in sites)
        if part < _LEAST_PYTHON_PART or share < _LEAST_SHARE:
            continue
        what = (
            f"{module.name} is bound by Python: a call runs {operators:.0f} small operators, "
            f"and {part:.0%} of its time passes between their kernels."
        )
        loop = _slow_loop(process, {site.place for site in sites})
        if loop is not None:
            fix = "Replace this loop by operations on whole tensors, or wrap the module in torch.compile."
            cells = [layer.kind for layer in layers if layer.kind in ("LSTMCell", "GRUCell", "RNNCell")]
            if cells:
                fix = f"Use nn.{cells[0].removesuffix('Cell')}, which runs the whole sequence in one call."
            yield finding("python_bound", loop, share, what=what, fix=fix)
            continue
        fix = "Give it larger batches, or wrap it in torch.compile."
        if not process.observed.backward_passes:
            fix = "Give it larger batches, or let `bench-runner tune -- <this command>` compile it."
        yield finding("python_bound", Place(module.file, module.line), share, what=what, fix=fix)


def _slow_loop(process: Process, calls: set[Place]) -> Place | None:
    """Returns the slowest line of a loop of the user's that takes most of the time within these calls."""
    total_s = 0.0
    lines: dict[Place, float] = {}
    for sample in process.samples:
        stack = [Place(frame.file, frame.line) for frame in sample.stack]
        depth = next((index for index, place in enumerate(stack) if place in calls), None)
        if depth is None:
            continue
        total_s += sample.time_s
        looped = next((place for place in stack[:depth] if process.sources[place.file].loops(place.line)), None)
        if looped is not None:
            lines[looped] = lines.get(looped, 0.0) + sample.time_s
    if sum(lines.values()) <= total_s / 2:
        return None
    return max(lines, key=lines.__getitem__)
