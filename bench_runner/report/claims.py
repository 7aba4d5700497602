"""What an export claims, and what `check` found: for the terminal, as JSON, and as the export's own page."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from bench_runner.config.validation import validate
from bench_runner.config.variants import is_step_setting, step_settings, typed
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import has_tf32
from bench_runner.exporting.check import LEAST_SHARE, Checked
from bench_runner.exporting.record import ExportRecord
from bench_runner.report.console import say
from bench_runner.report.fields import speedup_text
from bench_runner.report.text import printable, short_path
from bench_runner.verify.checks.limits import limits_of
from bench_runner.verify.verification import tolerance_of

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
    variant = {key: x for key, x in (record.measured["variant"] or {}).items() if not is_step_setting(key)}
    return f"{typed(variant | step_settings(record.config))} {validate(record.config).setting.label()}".strip()


def _speed(measured: Figures) -> str:
    times = f"{units.seconds(measured['time_s'])} against {units.seconds(measured['baseline_time_s'])}"
    return f"{speedup_text(measured)} as fast as eager fp32, {times}"


def _loss(record: ExportRecord, measured: Figures) -> str:
    own, is_training = defaultdict(lambda: None, measured), record.benchmark == "train"
    parts = [f"relative error {own['relative_error']:.1e}{' in the gradients' * is_training}"]
    if own["label_agreement"] is not None:
        ties = own["label_agreement_with_ties"]
        with_ties = f" ({ties:.1%} with near ties)" if ties not in (None, own["label_agreement"]) else ""
        parts.append(f"{own['label_agreement']:.1%} of labels agree{with_ties}")
    parts += [f"SNR {own['snr_db']:.1f} dB"] if own["snr_db"] else []
    parts += [f"cosine {own['cosine_similarity']:.4f}"] if own["cosine_similarity"] else []
    return ", ".join(parts)


def _limits(record: ExportRecord) -> Iterator[str]:
    config = validate(record.config)
    if not (config.is_lossy(record.benchmark) and (config.precision.quantize or record.measured["variant"])):
        more = ", and in gradients what rounding alone needs" * (record.benchmark == "train")
        yield f"relative error {tolerance_of(config, has_tf32(record.measured)):.2g}{more}"
    if not config.is_lossy(record.benchmark):
        return
    limits = limits_of(config)
    yield from (
        [f"{limits.min_agreement:.1%} of labels{', with near ties' * limits.forgives_ties}"]
        if limits.min_agreement
        else []
    )
    yield from [f"SNR {limits.min_snr_db:g} dB"] if limits.min_snr_db else []
    yield from [f"cosine {limits.min_cosine:g}"] if limits.min_cosine else []
    yield from [f"relative error {limits.tolerance:.2g}"] if limits.tolerance < float("inf") else []


def _input(record: ExportRecord) -> str:
    own = record.measured
    if own["track_s"]:
        return f"{own['track_s']:.3g} s of {own['input']}"
    return (
        f"{units.counted(own['verified_items'], 'sample')} of {own['input']}" if own["verified_items"] else own["input"]
    )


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


def print_check(console: Console, checked: Checked) -> None:
    record = checked.record
    say(console, f"{_model(record)} with {_setting(record)}, on {_input(record)}", "bold")
    for name, measured in (("Claimed", record.measured), ("Here", checked.measured)):
        lines = [_speed(measured)] if "speedup" in measured else []
        lines += [_loss(record, measured)] if "relative_error" in measured else []
        if name == "Here" and checked.input:
            name = f"Here, with {checked.input}"
        for line in [f"{name}, on {_machine(measured)}:", *(f"  {line}" for line in lines)] if lines else ():
            say(console, f"  {line}")
    if checked.problem:
        say(console, f"The claim fails here. {checked.problem}", "red")
    elif checked.is_unsure:
        text = f"The output is right. The speed-up is below {LEAST_SHARE:.0%} of the claim, but within the noise."
        say(console, f"{text} Raise timing.budget_s to settle it.", "yellow")
    else:
        say(console, "The claim holds here.", "green")
    if checked.input == "made-up input":
        say(console, "The export holds none of the samples of its claim. For real ones, add verify.input=FILE.")


def check_as_json(checked: Checked) -> Tree:
    verdict = {"holds": not checked.problem, "is_unsure": checked.is_unsure, "problem": checked.problem}
    verdict["input"] = checked.input or checked.record.measured["input"]
    return verdict | checked.measured | {"claimed": checked.record.measured}


def _plain(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"([\\`*<>|#&!~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:]))", r"\\\1", printable(" ".join(text.split())))


def page(record: ExportRecord) -> str:
    own, is_training = record.measured, record.benchmark == "train"
    names = [one.partition(" ")[0] for one in record.inputs]
    call = record.call or ", ".join(name if name.isidentifier() else "x" for name in names)
    uses = _USES["train"] if is_training else _USES["call"] + _USES["separate"] * record.separates
    code = "\n".join(uses).replace("{names}", call)
    runtime = own["runtime_version"] and f"{record.config['optimize']['mode']} {own['runtime_version']}"
    facts = {
        "Setting": _setting(record),
        "Speed": f"{_speed(own)}, in {units.counted(own['pairs'], 'pair')} of processes that took turns",
        "Loss against eager fp32": _loss(record, own),
        "Its limits": ", ".join(_limits(record)),
        "Checked on": _input(record),
        "Shapes": ", ".join(record.inputs),
        "A picture's preprocessing": record.preprocessing,
        "Weights": own["weights"],
        "Layers kept in float": ", ".join(own["float_layers"] or ()),
        "Memory": own["peak_memory_bytes"] and f"{units.size(own['peak_memory_bytes'])}, in the run that was exported",
        "Machine": ", ".join(filter(None, [_machine(own), runtime, units.counted(own["threads"], "thread")])),
        "Signature": f"{record.signature}, exported on {record.exported_at[:10]}",
    }
    rows = "".join(f"| {name} | {_plain(text)} |\n" for name, text in facts.items() if text)
    warnings = "".join(f"**{_plain(warning)}**\n\n" for warning in record.warnings)
    shell = "From a shell, `python model.py song.flac stems` writes a WAV file for each source.\n\n" * record.separates
    guards = (
        "" if is_training else " A call that it was not proven for runs in eager PyTorch, with a warning, or raises."
    )
    holds_real = own["input"] != "noise" and not record.has_made_up_samples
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
