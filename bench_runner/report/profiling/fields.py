"""The columns of a profile's tables, which the terminal and the page share."""

from collections.abc import Callable

from bench_runner.core import units
from bench_runner.profiling.profile import Layer, Line, ModuleProfile, Phase, Profile, Rank
from bench_runner.report.console import Field
from bench_runner.report.profiling.layer_groups import time_of
from bench_runner.report.profiling.wording import layer_name, percent, phases_of, place, share_of_step, step_time_s

_MAX_TENSORS = 3


def phase_fields(profile: Profile) -> list[Field[Phase]]:
    times_s = profile.step_phases_s
    return [
        Field("phase", str, is_number=False),
        Field("time", lambda phase: units.seconds(times_s[phase])),
        Field("share", lambda phase: percent(share_of_step(times_s[phase], profile))),
    ]


def rank_fields(profile: Profile) -> list[Field[Rank]]:
    def phase_field(phase: Phase) -> Field[Rank]:
        return Field(phase, lambda rank: _optional(rank.step_phases_s.get(phase), units.seconds))

    return [
        Field("rank", lambda rank: str(rank.rank)),
        Field("steps", lambda rank: f"{rank.steps:,}"),
        Field("a step", lambda rank: units.seconds(sum(rank.step_phases_s.values()))),
        *map(phase_field, phases_of(profile)),
    ]


def module_fields(profile: Profile) -> list[Field[ModuleProfile]]:
    return [
        Field("module", _module_name, is_number=False),
        Field("share", lambda module: percent(module.share)),
        Field("in a step", lambda module: _optional(module.share * step_time_s(profile), units.seconds)),
        Field("calls", lambda module: f"{module.calls:,}"),
        Field("parameters", lambda module: _count(module.parameters)),
        Field("called at", lambda module: place(module.file, module.line), is_number=False),
        Field("shapes", _shapes, is_number=False),
    ]


def line_fields() -> list[Field[Line]]:
    return [
        Field("line", lambda line: place(line.file, line.line), is_number=False),
        Field("share", lambda line: percent(line.share)),
        Field("code", lambda line: " ".join(line.code.split()), is_number=False),
        Field("mostly in", lambda line: line.callee or "", is_number=False),
    ]


def layer_fields(profile: Profile, name_width: int | None = None) -> list[Field[Layer]]:
    """The columns of layers. Only in training is their time split into forward and backward."""
    times: list[Field[Layer]] = [Field("time", lambda layer: units.seconds(time_of(layer)))]
    if any(layer.backward_s for layer in profile.layers):
        times.append(Field("forward", lambda layer: _optional(layer.forward_s, units.seconds)))
        times.append(Field("backward", lambda layer: _optional(layer.backward_s, units.seconds)))
    return [
        Field("layer", lambda layer: layer_name(layer, profile, name_width), is_number=False),
        Field("class", lambda layer: layer.kind, is_number=False),
        Field("share", lambda layer: percent(share_of_step(time_of(layer), profile))),
        *times,
        Field("FLOPs", lambda layer: _optional(layer.flops, _count)),
        Field("bytes", lambda layer: _optional(layer.bytes, units.size)),
        Field("ceiling", lambda layer: percent(ceiling_share(layer))),
        Field("bound", lambda layer: layer.bound or "", is_number=False),
    ]


def layer_detail_fields() -> list[Field[Layer]]:
    """The further columns of layers, for which only the page has room."""
    return [
        Field("calls", lambda layer: _optional(round(layer.calls, 2), "{:,g}".format)),
        Field("in Python", lambda layer: _optional(layer.python_s, units.seconds)),
        Field("note", lambda layer: layer.note or "", is_number=False),
    ]


def ceiling_share(layer: Layer) -> float | None:
    """Returns how close a layer comes to the nearer of the two ceilings."""
    shares = [share for share in (layer.compute_share, layer.bandwidth_share) if share is not None]
    return max(shares, default=None)


def _optional(amount: float | None, spell: Callable[[float], str]) -> str:
    if not amount:
        return ""
    return spell(amount)


def _count(amount: float) -> str:
    """Returns a count such as `66.9 M`."""
    if amount < 1000:
        return f"{amount:.0f}"
    return units.flop(amount).removesuffix("FLOP")


def _module_name(module: ModuleProfile) -> str:
    if module.method in ("forward", "__call__"):
        return module.name
    return f"{module.name}.{module.method}"


def _shapes(module: ModuleProfile) -> str:
    """Returns the shapes of the commonest call, each once, and how many kinds of call there are besides."""
    if not module.shapes:
        return ""
    distinct = list(dict.fromkeys(map(tuple, module.shapes[0])))
    words = ["[" + ",".join(map(str, shape)) + "]" for shape in distinct[:_MAX_TENSORS]]
    if len(distinct) > _MAX_TENSORS:
        words.append("…")
    if module.distinct_shapes > 1:
        words.append(f"+{module.distinct_shapes - 1:,} more")
    return " ".join(words)
