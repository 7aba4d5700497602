"""What `tune` found for a training script: for the terminal, for the export's pages, and as JSON."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.tree import Tree
from bench_runner.exporting import layout
from bench_runner.report.console import Field, print_narrowed_table, say
from bench_runner.report.export_page import as_markdown
from bench_runner.report.fields import speedup_text
from bench_runner.report.html.curve_charts import write_curves_page
from bench_runner.report.text import short_path
from bench_runner.report.training_lines import lines_for
from bench_runner.scripts.command import ScriptCommand
from bench_runner.tuning.training import tune
from bench_runner.tuning.training.result import Outcome, TrainingResult, Trial
from bench_runner.tuning.training.speed import TrainingClaim
from bench_runner.verify.curves.judging import CurveVerdict

_UNCHANGED = "No change was proven to be faster, so run the script as before."
_TRIAL_FIELDS = [
    Field[Trial]("change", lambda trial: trial.change, is_number=False),
    Field[Trial]("gain", lambda trial: f"{trial.speedup:.2f}x" if trial.speedup else ""),
    Field[Trial]("peak memory", lambda trial: units.size(trial.peak_memory_bytes) if trial.peak_memory_bytes else ""),
    Field[Trial]("outcome", lambda trial: trial.outcome, is_number=False),
]
_PAGE = """# A training script's setting

{summary}

```sh
python run.py train.py ARGS
python run.py torchrun --nproc-per-node 2 train.py ARGS
```

run.py needs only torch. It leaves the batch, the learning rate and the order of the data as they are, and so the
model and the optimizer that the script saves. A checkpoint loads and resumes with or without it.
"""
_MORE = """
{curves} draws the loss curves, and {record} has the figures. They hold for the script, data and device that were
measured. With other ones, run `bench-runner tune` again.

To edit the script instead:

```python
{lines}
```
"""


def print_training(console: Console, result: TrainingResult, command: ScriptCommand) -> None:
    say(console)
    if result.trials:
        say(console, "Each change, on top of those that were kept before it, in a short run", "dim")
        print_narrowed_table(console, _TRIAL_FIELDS, result.trials)
        say(console)
    for sentence in _notes(result):
        say(console, sentence)
    if result.problem:
        say(console, result.problem, "red")
        return
    headline, *details = _summary(result)
    say(console, headline, "bold")
    for sentence in details:
        say(console, f"  {sentence}")
    if not (result.claim and result.folder):
        return
    say(console, f"  The curves are in {short_path(result.folder / layout.CURVES)}. To train with it:")
    say(console, f"  {shlex.join(command.through(Path(short_path(result.folder / layout.RUNNER))).words)}", "cyan")
    say(console, "Or put this into the script:", "bold")
    for line in lines_for(result.setting, result.facts, with_places=True):
        say(console, f"  {line}")


def write_pages(result: TrainingResult, folder: Path) -> None:
    """Writes the export's README and its curves. They name no file or argument of the user's."""
    text = _PAGE.format(summary=as_markdown(" ".join(_summary(result))))
    if result.curve:
        lines = "\n".join(lines_for(result.setting, result.facts, with_places=False))
        text += _MORE.format(curves=layout.CURVES, record=layout.TRAINING, lines=lines)
        curves = [(str(setting), curve) for setting, curve in [(result.setting, result.curve), *result.refused_curves]]
        write_curves_page(folder / layout.CURVES, "Loss curves", curves)
    (folder / "README.md").write_text(text, encoding="utf-8")


def as_json(result: TrainingResult) -> Tree:
    return tune.as_json(result) | {"lines": list(lines_for(result.setting, result.facts, with_places=True))}


def _notes(result: TrainingResult) -> Iterator[str]:
    reasons: dict[str, str] = {}
    for trial in result.trials:
        if trial.reason:
            reasons.setdefault(trial.reason, trial.change)
    for reason, change in reasons.items():
        yield f"{change}: {reason}"
    if any(trial.outcome is Outcome.NO_TIME for trial in result.trials):
        yield "To try the changes that had no time, raise --budget."
    yield from result.notes


def _summary(result: TrainingResult) -> Iterator[str]:
    claim = result.claim
    if not (claim and result.curve):
        yield _UNCHANGED
        yield f"It takes {units.rate(result.baseline_steps_per_s)} steps a second."
        return
    yield f"With {result.setting}, the script trains {speedup_text(asdict(claim))} as fast."
    yield (
        f"It takes {units.rate(claim.steps_per_s)} steps a second against {units.rate(claim.baseline_steps_per_s)}, "
        f"in {claim.pairs} pairs of runs of {claim.steps:,} steps, after their warm-up."
    )
    if result.setting.compile:
        yield _compiling_text(claim)
    before = units.size(claim.baseline_peak_memory_bytes)
    yield f"Its peak memory is {units.size(claim.peak_memory_bytes)} against {before}."
    yield _curve_text(result.curve)


def _compiling_text(claim: TrainingClaim) -> str:
    text = f"Compiling adds {units.seconds(claim.setup_s)} to each run"
    if claim.pays_after_steps is None:
        return f"{text}."
    text += f", which has paid after {claim.pays_after_steps:,} steps."
    if claim.first_setup_s and claim.first_setup_s > 1.5 * claim.setup_s:
        first = units.seconds(claim.first_setup_s)
        text += f" The first time, it took {first}, or {claim.first_pays_after_steps:,} steps."
    return text


def _curve_text(curve: CurveVerdict) -> str:
    if curve.is_exact:
        return f"Over {curve.steps:,} steps, the batches and each loss are the same as without it."
    return (
        f"Over {curve.steps:,} steps on the same batches, the loss curve holds. Its relative difference from the "
        f"script's own is {curve.deviation:.2g}, and that of the script from itself is {curve.spread:.2g}."
    )
