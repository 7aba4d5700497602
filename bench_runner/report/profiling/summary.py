"""A script's profile for a terminal. The findings come last, where the eye is when the command ends."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from bench_runner.core import units
from bench_runner.profiling.profile import Line, Phase, Profile
from bench_runner.report.console import Field, print_narrowed_table, print_table, say
from bench_runner.report.profiling import fields, wording
from bench_runner.report.profiling.layer_groups import grouped_layers
from bench_runner.report.text import short_path, store_option
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.store import Store

_MAX_MODULES = 5
_MAX_LINES = 4
_MAX_LAYERS = 6
_LEAST_LINE_SHARE = 0.01
_LEAST_SHARE_TO_TUNE = 0.2  # Below it, even a model that is twice as fast saves under a tenth of the time.
_BAR_WIDTH = 40
_LAYER_FIGURES_WIDTH = 55  # of the columns that are never dropped
_LINE_FIGURES_WIDTH = 11
_LEAST_CODE_WIDTH = 24
_MAX_TEXT_WIDTH = 120


def print_profile(console: Console, profile: Profile, page: Path | None) -> None:
    say(console, profile.command, "bold")
    _say_wrapped(console, wording.overview(profile))
    _print_phases(console, profile)
    _print_modules(console, profile)
    _print_lines(console, profile)
    _print_layers(console, profile)
    say(console)
    for note in profile.notes:
        _say_wrapped(console, note, label="Note: ")
    if page:
        say(console, f"Timeline, roofline and full tables: {short_path(page)}")
    _print_findings(console, profile)


def print_next_command(console: Console, profile: Profile, command: ScriptCommand, store: Store) -> None:
    """Suggests `tune` if it takes the script, and if the modules' share of the time makes that worth while."""
    is_training = any(profile.step_phases_s.get(phase) for phase in (Phase.BACKWARD, Phase.OPTIMIZER))
    share = sum(module.share for module in profile.modules if module.method != "generate")
    if is_training or len(profile.ranks) > 1 or share < _LEAST_SHARE_TO_TUNE:
        return
    say(console)
    say(console, "To search for a faster setting of the model, and export it:")
    say(console, f"  bench-runner tune --out fast{store_option(store)} -- {command}")


def _print_phases(console: Console, profile: Profile) -> None:
    block = "#" if console.options.ascii_only else "█"

    def bar(phase: Phase) -> str:
        return block * round(_BAR_WIDTH * wording.share_of_step(profile.step_phases_s[phase], profile))

    _print_heading(console, f"A step takes {units.seconds(wording.step_time_s(profile))}")
    bars = Field("", bar, is_number=False)
    print_table(console, [*fields.phase_fields(profile), bars], wording.phases_of(profile))
    if len(profile.ranks) > 1:
        say(console)
        print_table(console, fields.rank_fields(profile), profile.ranks, may_drop=False)


def _print_modules(console: Console, profile: Profile) -> None:
    shown = profile.modules[:_MAX_MODULES]
    if shown:
        _print_heading(console, "Modules' forward calls" + _first_of(shown, profile.modules))
        print_narrowed_table(console, fields.module_fields(profile), shown, dispensable=[["in a step"], ["parameters"]])


def _print_lines(console: Console, profile: Profile) -> None:
    shown = [line for line in profile.lines if line.share >= _LEAST_LINE_SHARE][:_MAX_LINES]
    if shown:
        _print_heading(console, "Your lines in the phase other")
        print_narrowed_table(console, fields.line_fields(), _abridged(shown, console.width))


def _abridged(lines: list[Line], width: int) -> list[Line]:
    """Returns the lines with their callees' last two names, and as much of their code's start as there is room for."""
    callees = [".".join((line.callee or "").split(".")[-2:]) for line in lines]
    places = [wording.place(line.file, line.line) for line in lines]
    room = max(_LEAST_CODE_WIDTH, width - max(map(len, places)) - max(map(len, callees)) - _LINE_FIGURES_WIDTH)
    abridged = []
    for line, callee in zip(lines, callees, strict=True):
        code = line.code.strip()
        if len(code) > room:
            code = code[: room - 1] + "…"
        abridged.append(replace(line, code=code, callee=callee))
    return abridged


def _print_layers(console: Console, profile: Profile) -> None:
    layers = grouped_layers(profile.layers)
    shown = layers[:_MAX_LAYERS]
    if shown:
        _print_heading(console, "Layers in a step" + _first_of(shown, layers))
        columns = fields.layer_fields(profile, name_width=console.width - _LAYER_FIGURES_WIDTH)
        print_narrowed_table(console, columns, shown, dispensable=[["forward", "backward"], ["class"]])
    for sentence in wording.about_layers(profile):
        _say_wrapped(console, sentence)


def _print_findings(console: Console, profile: Profile) -> None:
    _print_heading(console, "Findings")
    if not profile.findings:
        say(console, wording.NO_FINDINGS)
    for number, finding in enumerate(profile.findings, 1):
        label = f"{number}. "
        indent = " " * len(label)
        place = wording.place(finding.file, finding.line)
        say(console, f"{label}{place}, {wording.percent(finding.share)} of the time", "yellow")
        _say_wrapped(console, finding.what, label=indent)
        _say_wrapped(console, finding.fix, label=f"{indent}Fix: ")


def _print_heading(console: Console, heading: str) -> None:
    say(console)
    say(console, heading, "bold")


def _first_of(shown: Sequence[object], everything: Sequence[object]) -> str:
    if len(shown) == len(everything):
        return ""
    return f" (the costliest {len(shown)} of {len(everything):,})"


def _say_wrapped(console: Console, text: str, label: str = "") -> None:
    """Prints a paragraph that hangs from its label. Words stay whole, since they may be paths or code."""
    paragraph = textwrap.fill(
        text,
        width=min(console.width, _MAX_TEXT_WIDTH),
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
    say(console, paragraph)
