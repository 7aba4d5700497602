"""What was recorded of a script, as the commands see it."""

from dataclasses import dataclass, field

from bench_runner.scripts.place import Place
from bench_runner.scripts.recording.candidate import ScriptLoader


@dataclass(frozen=True, kw_only=True)
class RecordedModule:
    """An outermost module that can be measured."""

    name: str  # its class, with a number if several share that. It suits a folder.
    overrides: list[str]  # the model, and the script's own device, threads and baseline. The user's go after them.
    place: Place  # where the script calls it most
    calls: int  # that the script made while it was watched
    time_s: float  # of those calls, without what recording them took
    is_trained: bool  # The script updates its weights, so an export of them would never apply.
    has_unseeded_weights: bool = False  # They are drawn anew in each run, so an export would never apply either.
    setting: list[str] = field(default_factory=list)  # the overrides of the script's setting, unless it is eager fp32
    training: list[str] = field(default_factory=list)  # those of its training step, if a backward pass reaches it
    generates: bool = False  # Its calls are of `generate`.
    within: str | None = None  # the outermost call, such as `GPT2LMHeadModel.generate`, if it is only a part of that
    loader: ScriptLoader | None = None  # if loaders were recorded


@dataclass(frozen=True, kw_only=True)
class Recording:
    modules: list[RecordedModule]  # the costliest first. There is at least one.
    left_out: list[str]  # a sentence for each module that cannot be measured, with the reason
    has_finished: bool  # False if the script was stopped
    startup_s: float  # until its first call of a module
    wall_s: float  # of the whole run, without what recording took
