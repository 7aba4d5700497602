"""What an export claims, and what `check` found: for the terminal, as JSON, and as the export's own page."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from bench_runner.config.validation import validate
from bench_runner.config.variants import as_typed, is_step_setting, step_settings
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import has_tf32
from bench_runner.exporting.check import LEAST_SHARE, CheckResult
from bench_runner.exporting.record import ExportRecord
from bench_runner.report.console import say
from bench_runner.report.fields import speedup_text
from bench_runner.report.text import printable, short_path
from bench_runner.verify.checks.limits import limits_of
from bench_runner.verify.tolerances import tolerance_of

_USES = {
    "call": ["net = model.load()", "y = net({names})"],
    "separate": ["stems = model.separate(audio, sample_rate)  # [channels, time] to [sources, channels, time]"],
    "train": [
        "step = model.wrap(net, optimizer, lambda forward, x, target: loss_fn(forward(x).float(), target))",
        "for x, target in loader:",
        "    loss = step(x, target)",
    ],
}


def _model(record: ExportRecord) -> str:
    return str(record.config["model"].get("name") or record.measured["model"])


def _setting(record: ExportRecord) -> str:
    variant = {key: value for key, value in (record.measured["variant"] or {}).items() if not is_step_setting(key)}
    return f"{as_typed(variant | step_settings(record.config))} {validate(record.config).setting.label()}".strip()


def _speed(measured: Figures) -> str:
    times = f"{units.seconds(measured['time_s'])} against {units.seconds(measured['baseline_time_s'])}"
    return f"{speedup_text(measured)} as fast as eager fp32, {times}"


def _loss(record: ExportRecord, measured: Figures) -> str:
    """Returns how far the output lies from eager fp32's, in each measure that was taken."""
    where = ""
    if record.benchmark == "train":
        where = " in the gradients"
    parts = [f"relative error {measured['relative_error']:.1e}{where}"]
    agreement = measured.get("label_agreement")
    if agreement is not None:
        ties = measured.get("label_agreement_with_ties")
        with_ties = "" if ties in (None, agreement) else f" ({ties:.1%} with near ties)"
        parts.append(f"{agreement:.1%} of labels agree{with_ties}")
    if measured.get("snr_db"):
        parts.append(f"SNR {measured['snr_db']:.1f} dB")
    if measured.get("cosine_similarity"):
        parts.append(f"cosine {measured['cosine_similarity']:.4f}")
    return ", ".join(parts)


def _limits(record: ExportRecord) -> Iterator[str]:
    """Yields each limit that the export's output was held to."""
    config = validate(record.config)
    is_lossy = config.is_lossy(record.benchmark)
    if not (is_lossy and (config.precision.quantize or record.measured["variant"])):
        more = ""
        if record.benchmark == "train":
            more = ", and in gradients what rounding alone needs"
        yield f"relative error {tolerance_of(config, has_tf32(record.measured)):.2g}{more}"
    if not is_lossy:
        return
    limits = limits_of(config)
    if limits.min_agreement:
        ties = ", with near ties" if limits.forgives_ties else ""
        yield f"{limits.min_agreement:.1%} of labels{ties}"
    if limits.min_snr_db:
        yield f"SNR {limits.min_snr_db:g} dB"
    if limits.min_cosine:
        yield f"cosine {limits.min_cosine:g}"
    if limits.tolerance < float("inf"):
        yield f"relative error {limits.tolerance:.2g}"


def _input(record: ExportRecord) -> str:
    """Returns what the claim was measured on, and how much of it."""
    measured = record.measured
    if measured["track_s"]:
        return f"{measured['track_s']:.3g} s of {measured['input']}"
    if measured["verified_items"]:
        return f"{units.counted(measured['verified_items'], 'sample')} of {measured['input']}"
    return str(measured["input"])


def _machine(measured: Figures) -> str:
    return f"{measured['device_name']}, torch {measured['torch_version']}"


def print_export(console: Console, record: ExportRecord, folder: Path) -> None:
    say(console, f"Exported {_model(record)} with {_setting(record)} to {short_path(folder)}", "bold")
    say(console, f"  From the folder it is {_speed(record.measured)}.")
    say(console, f"  On {_input(record)}: {_loss(record, record.measured)}.")
    say(console, f"  {record.other_sizes}")
    for warning in record.warnings:
        say(console, f"  {warning}", "yellow")
    say(console, "  Its README.md says how to load it. To check it on another machine:")
    say(console, f"  {shlex.join(['bench-runner', 'check', short_path(folder)])}", "cyan")


def export_as_json(record: ExportRecord, folder: Path) -> Tree:
    names = {"folder": str(folder.absolute()), "signature": record.signature, "benchmark": record.benchmark}
    return names | record.measured | {"warnings": record.warnings}


def _print_measured(console: Console, title: str, record: ExportRecord, measured: Figures) -> None:
    """Prints the speed and the loss, as far as they were measured."""
    lines = []
    if "speedup" in measured:
        lines.append(_speed(measured))
    if "relative_error" in measured:
        lines.append(_loss(record, measured))
    if lines:
        say(console, f"  {title}, on {_machine(measured)}:")
    for line in lines:
        say(console, f"    {line}")


def print_check(console: Console, checked: CheckResult) -> None:
    record = checked.record
    say(console, f"{_model(record)} with {_setting(record)}, on {_input(record)}", "bold")
    _print_measured(console, "Claimed", record, record.measured)
    _print_measured(console, f"Here, with {checked.input}" if checked.input else "Here", record, checked.measured)
    if checked.problem:
        say(console, f"The claim fails here. {checked.problem}", "red")
    elif checked.is_unsure:
        text = f"The output is right. The speed-up is below {LEAST_SHARE:.0%} of the claim, but within the noise."
        say(console, f"{text} Raise timing.budget_s to settle it.", "yellow")
    else:
        say(console, "The claim holds here.", "green")
    if checked.is_on_synthetic_input:
        say(console, "The export holds none of the samples of its claim. For real ones, add verify.input=FILE.")


def check_as_json(checked: CheckResult) -> Tree:
    verdict = {"holds": not checked.problem, "is_unsure": checked.is_unsure, "problem": checked.problem}
    verdict["input"] = checked.input or checked.record.measured["input"]
    return verdict | checked.measured | {"claimed": checked.record.measured}


def _plain(text: str) -> str:
    """Returns the text on one line, escaped so that Markdown shows it as it is."""
    return re.sub(r"([\\`*<>|#&!~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:]))", r"\\\1", printable(" ".join(text.split())))


def _usage_code(record: ExportRecord) -> str:
    """Returns the lines that use the export, after `import model`."""
    if record.benchmark == "train":
        return "\n".join(_USES["train"])
    names = [described.partition(" ")[0] for described in record.inputs]
    call = record.call or ", ".join(name if name.isidentifier() else "x" for name in names)
    lines = list(_USES["call"])
    if record.separates:
        lines += _USES["separate"]
    return "\n".join(lines).replace("{names}", call)


def _facts_table(record: ExportRecord) -> str:
    """Returns the rows of the page's table of what was measured."""
    measured = record.measured
    runtime = measured["runtime_version"] and f"{record.config['optimize']['mode']} {measured['runtime_version']}"
    peak_bytes = measured["peak_memory_bytes"]
    facts = {
        "Setting": _setting(record),
        "Speed": f"{_speed(measured)}, in {units.counted(measured['pairs'], 'pair')} of processes that took turns",
        "Loss against eager fp32": _loss(record, measured),
        "Its limits": ", ".join(_limits(record)),
        "CheckResult on": _input(record),
        "Shapes": ", ".join(record.inputs),
        "A picture's preprocessing": record.preprocessing,
        "Weights": measured["weights"],
        "Layers kept in float": ", ".join(measured["float_layers"] or ()),
        "Memory": peak_bytes and f"{units.size(peak_bytes)}, in the run that was exported",
        "Machine": ", ".join(filter(None, [_machine(measured), runtime, units.counted(measured["threads"], "thread")])),
        "Signature": f"{record.signature}, exported on {record.exported_at[:10]}",
    }
    return "".join(f"| {name} | {_plain(text)} |\n" for name, text in facts.items() if text)


def page(record: ExportRecord) -> str:
    """Returns the text of an export's README.md."""
    code = _usage_code(record)
    rows = _facts_table(record)
    warnings = "".join(f"**{_plain(warning)}**\n\n" for warning in record.warnings)
    shell = ""
    if record.separates:
        shell = "From a shell, `python model.py song.flac stems` writes a WAV file for each source.\n\n"
    guards = ""
    if record.benchmark != "train":
        guards = " A call that it was not proven for runs in eager PyTorch, with a warning, or raises."
    holds_real = record.measured["input"] != "noise" and not record.has_made_up_samples
    samples = "**the real samples that it was checked on**" if holds_real else "made-up samples to check it on"
    return f"""# {_plain(_model(record))}

{warnings}```sh
pip install -r requirements.txt
```

```python
import model  # from this folder

{code}
```

{shell}{record.other_sizes}{guards}

## What was measured

The speed and the loss come from loading this folder.

| | |
|---|---|
{rows}
Another machine may give another speed-up. With bench-runner installed, `bench-runner check .` measures it there.

## Files

| | |
|---|---|
| `model.py` | The code to read. It runs on the `support_*` package. |
| `original.pt` | The model in fp32, with its weights and your code. It is a pickle, so trust it as you would code. |
| `artifacts/` | What the mode built, if it builds anything |
| `export.json`, `check/` | The claim, and {samples}. Only the check reads them. |
"""
