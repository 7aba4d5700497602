"""What `tune` found for a whole script: for the terminal, for the export's README, and as JSON."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.privacy import without_paths
from bench_runner.core.tree import Tree
from bench_runner.exporting import layout
from bench_runner.report import claims, export_page
from bench_runner.report.console import say
from bench_runner.report.fields import speedup_text
from bench_runner.report.text import short_path
from bench_runner.tuning.script.claim import Output, ScriptClaim
from bench_runner.tuning.script.outputs import GENERATED
from bench_runner.tuning.script.tune import TunedModule, TunedScript

_MOST_LISTED = 3
_CLEAR_GAIN = 1.05
_SURE_GAIN = 1.2


def print_script_tuning(console: Console, tuned: TunedScript) -> None:
    say(console)
    if tuned.folder:
        say(console, f"Exported to {short_path(tuned.folder)}", "bold")
        for module in tuned.exported:
            _print_module(console, module)
    for note in tuned.notes:
        say(console, f"  {note}")
    if tuned.claim:
        headline, *details = gain_sentences(tuned.claim)
        say(console, headline, "bold")
        for sentence in details:
            say(console, f"  {sentence}")
        for sentence, is_warning in _output_sentences(tuned.claim):
            say(console, f"  {sentence}", "yellow" if is_warning else "")
        if any(output.name == GENERATED and output.is_same is False for output in tuned.claim.outputs):
            for sentence in _causes_of_other_tokens(tuned):
                say(console, f"  {sentence}")
    if tuned.problem:
        say(console, tuned.problem, "red")
    elif not any(module.gains for module in tuned.modules):
        say(console, "No setting was confirmed to be faster than the script's own, so run it as before.", "bold")
    elif tuned.folder:
        command = tuned.plan.command.through(Path(short_path(tuned.folder / layout.RUNNER)))
        say(console, f"  {shlex.join(command.words)}", "cyan")


def _print_module(console: Console, module: TunedModule) -> None:
    record = module.record
    assert record is not None
    say(console, f"  {module.plan.name}, with {claims.setting_text(record)}:")
    say(console, f"    It is {claims.speed_text(record, record.measured)}.")
    say(console, f"    On {claims.input_text(record)}: {claims.loss_text(record, record.measured)}.")
    if record.generation:
        say(console, f"    That holds for this decoding: {claims.decoding_text(record)}.")
        say(console, f"    It gives {claims.rates_text(record.measured)}.")
    say(console, f"    {' '.join(filter(None, [record.other_sizes, claims.slow_calls_text(record.measured)]))}")
    for warning in record.warnings:
        say(console, f"    {warning}", "yellow")


def _causes_of_other_tokens(tuned: TunedScript) -> Iterator[str]:
    """Yields what may explain that the script generates other tokens with an export that has passed its check."""
    for module in tuned.exported:
        assert module.record is not None
        if not module.record.generation:
            continue
        if "sampled" in (module.record.measured["decoding"] or ""):
            yield (
                f"{module.plan.name} samples, and the export may draw other tokens from the same seed. "
                "So these runs do not show whether its texts are as good."
            )
        own_type = module.plan.search.config.precision.computes_in
        if own_type != "fp32":
            yield f"{module.plan.name} was checked against fp32, and the script's own {own_type} may give other words."
    yield "Texts of other lengths are other work, which the script's gain includes."


def gain_sentences(claim: ScriptClaim) -> Iterator[str]:
    """Yields the whole script's gain, and then what explains it."""
    subject = "The whole script is"
    if not claim.has_finished:
        subject = f"From its launch to its call number {claim.calls:,}, where it was stopped, the script is"
    times = f"{units.seconds(claim.time_s)} against {units.seconds(claim.baseline_time_s)}"
    pairs = units.counted(claim.pairs, "pair")
    yield f"{subject} {speedup_text(asdict(claim))} as fast, {times}, in {pairs} of runs."
    steady = claim.steady_speedup
    if steady:
        start_up = f"{units.seconds(abs(claim.added_startup_s))} {'later' if claim.added_startup_s > 0 else 'sooner'}"
        yield f"The model's first call ends {start_up}, and from there to the last the script is {steady:.2f}x as fast."
    if claim.speedup <= 1:
        longer = " Only a longer input would." if steady and steady > _CLEAR_GAIN else ""
        yield f"On this input, the export does not pay.{longer}"
    elif claim.verdict != "faster" and claim.speedup < _SURE_GAIN:
        yield "A gain this small is within the noise of these runs."
    for reason in claim.left_alone[:_MOST_LISTED]:
        yield f"A module was left alone, since {reason}."
    if claim.original_calls:
        calls = claim.fast_calls + claim.original_calls
        reason = next(iter(claim.reasons))
        yield f"{claim.original_calls:,} of {calls:,} calls ran in your own code. The commonest reason: {reason}."


def _output_sentences(claim: ScriptClaim) -> Iterator[tuple[str, bool]]:
    """Yields what became of the script's results, each with whether it is a warning."""
    same = [output for output in claim.outputs if output.is_same]
    if same:
        error = max(output.relative_error or 0.0 for output in same)
        rounding = f", within a relative error of {error:.1e}" if error else ""
        yield f"The same with the export{rounding}: {_names(same)}.", False
    differing = [output for output in claim.outputs if output.is_same is False]
    for output in differing[:_MOST_LISTED]:
        how = output.detail or f"by a relative error of {output.relative_error:.1e}"
        yield f"{output.name} differs with the export: {how}.", True
    if differing[_MOST_LISTED:]:
        yield f"These differ too: {_names(differing[_MOST_LISTED:])}.", True
    unknown = [output for output in claim.outputs if output.is_same is None]
    for detail in dict.fromkeys(output.detail for output in unknown):
        names = _names([output for output in unknown if output.detail == detail])
        yield f"Not compared: {names} ({detail}).", False


def _name(output: Output) -> str:
    if output.is_same and output.detail:
        return f"{output.name} ({output.detail})"
    return output.name


def _names(outputs: list[Output]) -> str:
    names = ", ".join(map(_name, outputs[:_MOST_LISTED]))
    if len(outputs) > _MOST_LISTED:
        return f"{names} and {len(outputs) - _MOST_LISTED:,} more"
    return names


def page(tuned: TunedScript) -> str:
    """Returns the README of a script's export. It names no argument or file of the user's, since exports are shared."""
    gain = []
    if tuned.claim:
        gain.append(export_page.as_markdown(without_paths(" ".join(gain_sentences(tuned.claim)))))
    elif not any(module.gains for module in tuned.exported):
        gain.append(f"No setting was faster than the script's own, so `{layout.RUNNER}` starts the script as it is.")
    records = {module.plan.name: module.record for module in tuned.modules if module.record}
    if len(records) == 1:
        return export_page.page(next(iter(records.values())), more=gain)
    return export_page.combined_page(records, more=gain)


def as_json(tuned: TunedScript) -> Tree:
    """Returns the costliest module's answer, with `modules` for each module's, and `script` for the whole."""
    modules = []
    for module in tuned.modules:
        answer = {"name": module.plan.name, "calls": module.plan.calls, "share": module.plan.share} | module.answer
        if module.record and tuned.folder:
            answer["export"] = claims.export_as_json(module.record, tuned.folder_of(module))
        modules.append(answer)
    return modules[0] | {
        "modules": modules,
        "script": tuned.claim and asdict(tuned.claim),
        "folder": tuned.folder and str(tuned.folder),
        "notes": tuned.notes,
        "problem": tuned.problem,
    }
