"""The sentences and names of a profile, which the terminal and the page share."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from bench_runner.core import units
from bench_runner.profiling.profile import Ceilings, Layer, Phase, Profile, Rank
from bench_runner.report.profiling.layer_groups import time_of

NO_FINDINGS = "None. Nothing that bench-runner looks for takes a notable share of the time."
_MAX_CLASSES = 4
_MAX_STEPS_UP = 2
_MAIN_MODULE_SHARE = 0.9


def percent(share: float | None) -> str:
    if share is None:
        return ""
    if 0 < share < 0.005:
        return "<1%"
    return f"{share:.0%}"


def step_time_s(profile: Profile) -> float:
    return sum(profile.step_phases_s.values())


def share_of_step(time_s: float, profile: Profile) -> float:
    if not step_time_s(profile):
        return 0.0
    return time_s / step_time_s(profile)


def phases_of(profile: Profile) -> list[Phase]:
    """Returns the phases that took any time, in a step's order."""
    return [phase for phase in Phase if profile.step_phases_s.get(phase)]


def place(file: str, line: int) -> str:
    """Returns `file:line`, with the file relative to the working folder, or else to its site-packages or the home."""
    path = Path(file)
    if not path.is_absolute():
        return f"{file}:{line}"
    if "site-packages" in path.parts:
        return f"{Path(*path.parts[path.parts.index('site-packages') :])}:{line}"
    relative = Path(os.path.relpath(path))
    is_near = relative.parts.count("..") <= _MAX_STEPS_UP and len(relative.parts) < len(path.parts)
    if is_near:
        return f"{relative}:{line}"
    home = os.environ.get("HOME", "/")
    if home != "/" and path.is_relative_to(home):
        return f"~/{path.relative_to(home)}:{line}"
    return f"{path}:{line}"


def layer_name(layer: Layer, profile: Profile, max_length: int | None = None) -> str:
    """Returns a layer's name, which starts with its module's unless that is the main module."""
    if not layer.name:
        has_layers = any(other.name for other in profile.layers if other.module == layer.module)
        return f"{layer.module} (itself)" if has_layers else layer.module
    name = layer.name
    if layer.module != _main_module(profile):
        name = f"{layer.module}.{name}"
    if max_length is None:
        return name
    return _without_parts(name, max_length)


def _without_parts(name: str, max_length: int) -> str:
    """Shortens a dotted name by whole parts: first those that lead to a block, then its start, then the rest.

    Its numbers stay, since they tell blocks apart.
    """
    parts = name.split(".")
    words = [index for index, part in enumerate(parts[:-1]) if part[:1].isalpha()]
    last_number = max((index for index, part in enumerate(parts[:-1]) if index not in words), default=0)
    leading = [index for index in words[1:] if index < last_number]
    for index in [*leading, *(index for index in words if index not in leading)]:
        if len(name) <= max_length:
            break
        parts[index] = "…"
        name = re.sub(r"\.?(…\.)+", "…", ".".join(parts))
    return name


def _main_module(profile: Profile) -> str | None:
    """Returns the name of the module that has nearly all of the modules' time, if there is one."""
    total = sum(module.share for module in profile.modules)
    if profile.modules and profile.modules[0].share >= _MAIN_MODULE_SHARE * total:
        return profile.modules[0].name
    return None


def overview(profile: Profile) -> str:
    """Says what ran, for how long, and how it ended."""
    steps = units.counted(profile.steps, "step")
    if len(profile.ranks) > 1:
        steps += f" on each of {len(profile.ranks)} ranks"
    threads = max((_stepping_threads(rank) for rank in profile.ranks), default=1)
    if threads > 1:  # Their steps overlap, and so add up to more than the time that passed.
        steps += f" in {threads} threads"
    if not profile.has_finished:
        ending = "was stopped"
    elif profile.ending_s:
        ending = f"finished {units.seconds(profile.ending_s)} later"
    else:
        ending = "finished"
    return (
        f"Start-up took {units.seconds(profile.startup_s)}. "
        f"Then {steps} took {units.seconds(profile.watched_s)} on {profile.device}, and the script {ending}."
    )


def _stepping_threads(rank: Rank) -> int:
    return len({span.thread for span in rank.timeline if span.phase == Phase.FORWARD})


def about_layers(profile: Profile) -> list[str]:
    """Says what the layers add up to, and what they are compared with."""
    sentences = []
    by_class = _shares(profile.layers, lambda layer: layer.kind or layer.module)[:_MAX_CLASSES]
    if by_class:
        sentences.append(f"Of the layers' time: {', '.join(by_class)}.")
    if any(layer.bound for layer in profile.layers):
        by_bound = _shares(profile.layers, lambda layer: layer.bound or "unknown")
        sentences.append(f"Bound by: {', '.join(by_bound)}.")
    sentences += map(_describe_ceilings, profile.ceilings)
    if profile.utilisation is not None:
        sentences.append(
            f"Utilisation: {percent(profile.utilisation)} of the arithmetic ceiling, while the model runs."
        )
    return sentences


def ceilings_name(ceilings: Ceilings) -> str:
    name = f"{ceilings.device}, {ceilings.dtype.removeprefix('torch.')}"
    if ceilings.threads:
        name += f", {units.counted(ceilings.threads, 'thread')}"
    return name


def _describe_ceilings(ceilings: Ceilings) -> str:
    rates = f"{units.flop(ceilings.flops_per_s)}/s and {units.size(ceilings.bytes_per_s)}/s"
    return f"Measured ceilings ({ceilings_name(ceilings)}): {rates}."


def _shares(layers: Sequence[Layer], name_of: Callable[[Layer], str]) -> list[str]:
    """Returns each name with its layers' share of the time, the largest first, and without those below 1%."""
    times_s: dict[str, float] = defaultdict(float)
    for layer in layers:
        times_s[name_of(layer)] += time_of(layer)
    total_s = sum(times_s.values())
    names = sorted(times_s, key=times_s.__getitem__, reverse=True)
    return [f"{name} {percent(times_s[name] / total_s)}" for name in names if times_s[name] > 0.01 * total_s]
