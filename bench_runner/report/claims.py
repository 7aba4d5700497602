"""What an export claims, and what `check` found: in words, for the terminal, and as JSON."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.console import Console

from bench_runner.config.validation import validate
from bench_runner.config.variants import as_typed, is_step_setting, step_settings
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import has_tf32
from bench_runner.exporting.check import LEAST_SHARE, CheckResult
from bench_runner.exporting.observations import PIPELINE_BEAMS, BeamTrial
from bench_runner.exporting.record import ExportRecord
from bench_runner.report.console import say
from bench_runner.report.fields import speedup_text
from bench_runner.report.text import short_path
from bench_runner.verify.checks.agreement import agreement_of
from bench_runner.verify.checks.limits import limits_of
from bench_runner.verify.texts import describe_texts, describe_true_error
from bench_runner.verify.tolerances import tolerance_of

_SAMPLING = {
    "the same tokens": "Such calls run in the export too, and drew the original's tokens from the same seed.",
    "other tokens": "Such calls run in the export too, but draw other tokens than the original from the same seed.",
    "refused": "Such calls run in the model's own code, with no speed-up.",
}


def model_text(record: ExportRecord) -> str:
    return str(record.config["model"].get("name") or record.measured["model"])


def setting_text(record: ExportRecord) -> str:
    variant = {key: value for key, value in (record.measured["variant"] or {}).items() if not is_step_setting(key)}
    return f"{as_typed(variant | step_settings(record.config))} {validate(record.config).setting.label()}".strip()


def speed_text(record: ExportRecord, measured: Figures) -> str:
    times = f"{units.seconds(measured['time_s'])} against {units.seconds(measured['baseline_time_s'])}"
    if measured.get("by_size"):
        times += f" for {units.counted(sum(sizes['calls'] for sizes in measured['by_size']), 'call')}"
    text = f"{speedup_text(measured)} as fast as eager fp32, {times}"
    if measured.get("model_speedup"):
        alone = f"The model alone is {measured['model_speedup']:.2f}x"
        around = "the tokenizer or processor"
        if record.overhead_of:
            around = f"the tokenizer and {record.overhead_of}"
        text += f", with {around} counted on both sides. {alone}"
    return text


def decoding_text(record: ExportRecord) -> str | None:
    """Returns the options of `generate` that the claim holds for."""
    if not record.generation:
        return None
    return f"{record.measured['decoding']}, batch size {record.measured['batch_size']}"


def rates_text(measured: Figures) -> str | None:
    """Returns how soon the first token comes, and how fast the others do."""
    if not measured.get("tokens_per_s"):
        return None
    parts = [
        f"the first token after {units.seconds(measured['first_token_s'])}",
        f"{measured['tokens_per_s']:,.0f} tokens a second",
    ]
    if measured.get("realtime_factor"):
        parts.append(f"{measured['realtime_factor']:,.1f}x real time")
    return ", ".join(parts)


def pipeline_texts(record: ExportRecord) -> Iterator[str]:
    """Yields what the export makes of each default of a `pipeline` that differs from the measured call."""
    facts = record.generation
    if not facts:
        return
    if facts["saved_in"]:
        yield (
            f"transformers loads this model in {facts['saved_in']}, and the export's words and speed-up were proven "
            'against fp32. So load it with dtype="float32".'
        )
    if facts["sampling"] and "sampled" not in record.measured["decoding"]:
        yield f"A text-generation pipeline samples unless it is given do_sample=False. {_SAMPLING[facts['sampling']]}"
    if facts["beams"]:
        yield _beams_text(facts["beams"])


def _beams_text(trial: BeamTrial) -> str:
    default = f"A speech pipeline uses {PIPELINE_BEAMS} beams unless it is given num_beams=1."
    if trial["problem"]:
        return f"{default} {trial['problem']} So such calls run in the model's own code, with no speed-up."
    speedup = trial["baseline_time_s"] / trial["time_s"]
    return f"{default} With them, the export is about {speedup:.1f}x as fast, with {describe_texts(trial['columns'])}."


def slow_calls_text(measured: Figures) -> str | None:
    """Returns how many of the claim's calls ran in the model's own code, if any did."""
    share = measured.get("fast_call_share")
    if share is None or share == 1:
        return None
    text = f"{1 - share:.1%} of the calls run in the model's own code, and the speed-up counts them."
    return " ".join([text, *(f"{reason}." for reason in measured.get("fallback_reasons") or ())])


def loss_text(record: ExportRecord, measured: Figures) -> str:
    """Returns how far the output lies from eager fp32's, in each measure that was taken."""
    if record.generation:
        parts = [f"relative error {measured['relative_error']:.1e} in the logits"]
        if measured.get("verified_texts"):
            parts = [describe_texts(measured), *filter(None, [describe_true_error(measured)]), *parts]
        return ", ".join(parts)
    where = ""
    if record.benchmark == "train":
        where = " in the gradients"
    parts = [f"relative error {measured['relative_error']:.1e}{where}"]
    if measured.get("worst_call_error"):
        parts[0] += f" ({measured['worst_call_error']:.1e} in the worst call)"
    agreement = agreement_of(measured)
    if agreement:
        ties = measured.get("label_agreement_with_ties")
        with_ties = "" if ties in (None, agreement.share) else f" ({ties:.1%} with near ties)"
        parts.append(f"{agreement}{with_ties}")
    if measured.get("snr_db"):
        parts.append(f"SNR {measured['snr_db']:.1f} dB")
    if measured.get("cosine_similarity"):
        parts.append(f"cosine {measured['cosine_similarity']:.4f}")
    return ", ".join(parts)


def limit_texts(record: ExportRecord) -> Iterator[str]:
    """Yields each limit that the export's output was held to."""
    config = validate(record.config)
    if record.generation:
        max_wer = config.verify.max_wer
        yield f"word error {max_wer:.1%}" if max_wer else "the same texts"
        return
    is_lossy = config.is_lossy(record.benchmark)
    if not (is_lossy and (config.precision.quantize or record.measured["variant"])):
        more = ""
        if record.benchmark == "train":
            more = ", and in gradients what rounding alone needs"
        yield f"relative error {tolerance_of(config, has_tf32(record.measured)):.2g}{more}"
    if not is_lossy:
        return
    limits = limits_of(config).for_measures(record.measured)
    agreement = agreement_of(record.measured)
    if limits.min_agreement and agreement:
        ties = ", with near ties" if limits.forgives_ties and agreement.things == "labels" else ""
        yield f"{limits.min_agreement:.1%} of {agreement.things}{ties}"
    if limits.min_snr_db:
        yield f"SNR {limits.min_snr_db:g} dB"
    if limits.min_cosine:
        yield f"cosine {limits.min_cosine:g}"
    if limits.tolerance < float("inf"):
        yield f"relative error {limits.tolerance:.2g}"


def input_text(record: ExportRecord) -> str:
    """Returns what the claim was measured on, and how much of it."""
    measured = record.measured
    if measured["track_s"]:
        return f"{measured['track_s']:.3g} s of {measured['input']}"
    if measured["verified_items"]:
        return f"{units.counted(measured['verified_items'], 'sample')} of {measured['input']}"
    return str(measured["input"])


def machine_text(measured: Figures) -> str:
    return f"{measured['device_name']}, torch {measured['torch_version']}"


def print_export(console: Console, record: ExportRecord, folder: Path) -> None:
    say(console, f"Exported {model_text(record)} with {setting_text(record)} to {short_path(folder)}", "bold")
    say(console, f"  From the folder it is {speed_text(record, record.measured)}.")
    say(console, f"  On {input_text(record)}: {loss_text(record, record.measured)}.")
    if record.generation:
        say(console, f"  That holds for this decoding: {decoding_text(record)}.")
        say(console, f"  It gives {rates_text(record.measured)}.")
    say(console, f"  {' '.join(filter(None, [record.other_sizes, slow_calls_text(record.measured)]))}")
    for text in pipeline_texts(record):
        say(console, f"  {text}")
    for warning in record.warnings:
        say(console, f"  {warning}", "yellow")
    ways = ["model.load()"]
    if record.applies:
        ways.insert(0, "model.apply(net)")
    if record.has_numpy_form:
        ways.append('model.load(framework="numpy")')
    if record.benchmark == "train":
        ways = ["model.wrap"]
    say(console, f"  Its README.md shows how to use it: {', '.join(ways)}. To check it on another machine:")
    say(console, f"  {shlex.join(['bench-runner', 'check', short_path(folder)])}", "cyan")


def export_as_json(record: ExportRecord, folder: Path) -> Tree:
    names: Tree = {"folder": str(folder.absolute()), "signature": record.signature, "benchmark": record.benchmark}
    ways = {"applies": record.applies, "has_numpy_form": record.has_numpy_form}
    if record.generation:
        names["pipeline"] = {name: record.generation.get(name) for name in ("beams", "sampling")}
    return names | record.measured | ways | {"warnings": record.warnings}


def _print_measured(console: Console, title: str, record: ExportRecord, measured: Figures) -> None:
    """Prints the speed and the loss, as far as they were measured."""
    lines = []
    if "speedup" in measured:
        lines.append(speed_text(record, measured))
    lines += filter(None, [rates_text(measured)])
    if "relative_error" in measured:
        lines.append(loss_text(record, measured))
    if lines:
        say(console, f"  {title}, on {machine_text(measured)}:")
    for line in lines:
        say(console, f"    {line}")


def print_check(console: Console, checked: CheckResult) -> None:
    record = checked.record
    say(console, f"{model_text(record)} with {setting_text(record)}, on {input_text(record)}", "bold")
    if record.generation:
        say(console, f"  Decoding: {decoding_text(record)}")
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


def checks_as_json(checks: Mapping[str, CheckResult]) -> Tree:
    """`checks` are by module. The folder of a script with several has a verdict on all, and each one's object."""
    modules = {name: check_as_json(checked) for name, checked in checks.items()}
    if len(modules) == 1:
        return next(iter(modules.values()))
    problems = [f"{name}: {checked.problem}" for name, checked in checks.items() if checked.problem]
    is_unsure = not problems and any(checked.is_unsure for checked in checks.values())
    return {"holds": not problems, "is_unsure": is_unsure, "problem": " ".join(problems) or None, "modules": modules}


def check_as_json(checked: CheckResult) -> Tree:
    verdict = {"holds": not checked.problem, "is_unsure": checked.is_unsure, "problem": checked.problem}
    verdict["input"] = checked.input or checked.record.measured["input"]
    return verdict | checked.measured | {"claimed": checked.record.measured}
