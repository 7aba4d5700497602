"""Puts a sweep's advice into words: which setting to use, why, and how."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from rich.console import Console

from bench_runner.backends.advice import snippet
from bench_runner.backends.spec import Usage
from bench_runner.config.compose.overrides import quoted
from bench_runner.config.registry import MODELS
from bench_runner.config.setting import SETTING, Setting
from bench_runner.config.variants import as_typed, first_values, step_settings
from bench_runner.core import tree, units
from bench_runner.core.columns import set_up_time_s
from bench_runner.core.row import Row, value_of
from bench_runner.exporting.record import EXPORTABLE
from bench_runner.report.bottleneck import bottlenecks
from bench_runner.report.console import say
from bench_runner.report.fields import break_even_text, curve_evidence, quality_text, speedup_text
from bench_runner.report.terminal import baseline_text
from bench_runner.report.text import reproduce_command, setting_text, store_option
from bench_runner.status import Status
from bench_runner.store.differences import settings_of, varying_choices, varying_paths
from bench_runner.store.settings import baseline_in, benchmark_of, is_untrained, ran_on, setting_of
from bench_runner.store.store import Store
from bench_runner.tuning.advice import (
    Advice,
    Choice,
    advise,
    changed_switches,
    first_input_shape,
    is_trusted,
    is_verified,
)
from bench_runner.tuning.stage import stage_of
from bench_runner.verify.basis import DATA_SAMPLES
from bench_runner.verify.checks.agreement import agreement_of
from bench_runner.verify.loss import objection_to
from bench_runner.verify.texts import describe_texts, describe_true_error

_MOST_PRINTED = 24
# The switches that matter only on CUDA, each with its name for people and the sweep that measures it.
_SWITCHES = {
    "tf32": ("TF32 everywhere", "precision.tf32=null,true"),
    "cudnn_benchmark": ("cuDNN autotuning", "cudnn_benchmark=false,true"),
}


@dataclass(frozen=True)
class Recommendation:
    """One block of advice, for the terminal and the HTML report."""

    heading: str
    lines: list[str]
    command: str | None = None  # that reproduces the choice, or that would settle it
    code: Sequence[str] = ()  # that applies the choice in PyTorch


def recommendations(rows: Sequence[Row], store: Store) -> list[Recommendation]:
    """Returns a block for each pipeline's bottleneck, and then one for each piece of work."""
    blocks = [Recommendation(heading, lines) for heading, lines in bottlenecks(rows)]

    @cache
    def swept_keys(model: str, benchmark: str) -> list[str]:
        return _size_keys([row for row in rows if (row["model"], row["benchmark"]) == (model, benchmark)])

    for advice in advise(rows):
        first = advice.rows[0]
        size_keys = _size_keys(advice.rows)
        keys = []
        if not stage_of(first):  # A search tries sizes that the user has not swept.
            keys = swept_keys(first["model"], first["benchmark"])
        work = _as_overrides(first, [key for key in keys if key not in size_keys])
        name = " ".join([first["model"], *work, first["benchmark"]])
        blocks.append(_recommendation(f"Recommendation for {name} on {first['device_name']}", advice, size_keys, store))
    return blocks


def print_advice(console: Console, rows: Sequence[Row], store: Store) -> None:
    blocks = recommendations(rows, store)
    for block in blocks[:_MOST_PRINTED]:
        say(console, block.heading, "bold")
        for line in block.lines:
            say(console, f"  {line}")
        if block.command:
            _print_command_and_code(console, block.command, block.code)
        say(console)
    if len(blocks) > _MOST_PRINTED:
        say(console, f"`bench-runner report` has the other {len(blocks) - _MOST_PRINTED} recommendations.\n")


def print_how_to_apply(console: Console, choice: Choice, store: Store) -> None:
    for line in _how_to_export(choice, store):
        say(console, f"  {line}")
    _print_command_and_code(console, _command_for(choice, store), _code_for(choice))


def _print_command_and_code(console: Console, command: str, code: Sequence[str]) -> None:
    say(console, f"  {command}", "cyan")
    for line in code:
        say(console, f"    {line}", "dim")


def _recommendation(heading: str, advice: Advice, size_keys: Sequence[str], store: Store) -> Recommendation:
    if not advice.choices:
        objections = [_why_not(row) for row in advice.rows if is_verified(row)]
        return Recommendation(heading, ["None: no setting ran, passed its check and loses nothing.", *objections])
    has_unpaired_sizes = len(advice.choices) > 1
    compared = advice.choices
    if has_unpaired_sizes:
        compared = [choice for choice in compared if len(choice.group) > 1 or choice.row["baseline_status"]]
    if not compared:
        lines, command = _how_to_pair_sizes(advice, size_keys, store)
        return Recommendation(heading, lines, command)

    choice, *others = compared
    if "batch_size" not in size_keys and baseline_in(choice.row).batch_size:
        size_keys = ["batch_size", *size_keys]
    lines = [_instruction(choice, size_keys, has_unpaired_sizes)]
    lines += _explain(choice, advice.rows)
    lines += _how_to_export(choice, store)
    for other in others:
        line = _instruction(other, size_keys, has_unpaired_sizes)
        if not other.is_baseline and other.row["verdict"] == "faster":
            line += f" It is {speedup_text(other.row)} as fast."
        lines.append(line)
    if has_unpaired_sizes:
        pairing_lines, pairing_command = _how_to_pair_sizes(advice, size_keys, store)
        lines += pairing_lines
        if pairing_command:
            lines[-1] += f" {pairing_command}"
    return Recommendation(heading, lines, _command_for(choice, store, varying_paths(advice.rows)), _code_for(choice))


def _size_keys(rows: Sequence[Row]) -> list[str]:
    """Returns the keys that tell the rows apart and are no part of their setting, such as batch_size or threads."""
    variant_keys = {key for row in rows for key in first_values(row["config"])}
    ignored = (*variant_keys, *SETTING, "launcher", "device", "verify")
    return [key for key in varying_choices(rows) if not tree.is_under(key, ignored)]


def _as_overrides(row: Row, keys: Sequence[str]) -> list[str]:
    settings = settings_of(row)
    return [f"{key}={setting_text(settings[key])}" for key in keys if settings.get(key) is not None]


def _instruction(choice: Choice, size_keys: Sequence[str], has_unpaired_sizes: bool) -> str:
    """Returns the sentence that names a choice. A size that was not paired is its condition, and no part of it."""
    setting = as_typed(choice.variant)
    if benchmark_of(choice.row).runs_model:
        setting = f"{setting} {choice.setting.label()}".lstrip()
    sizes = " ".join(_as_overrides(choice.row, size_keys))
    if not sizes:
        return f"Use {setting}."
    if has_unpaired_sizes:
        return f"With {sizes}, use {setting}."
    return f"Use {sizes} {setting}."


def _how_to_pair_sizes(advice: Advice, size_keys: Sequence[str], store: Store) -> tuple[list[str], str | None]:
    """Returns lines on the sizes that were not paired, and if there is one, the command that pairs the best two.

    Times from different minutes can differ by a third, so they choose nothing. They only say what to pair.
    """
    first, second, *_ = sorted(advice.choices, key=lambda choice: -choice.rate)
    leader = " ".join(_as_overrides(first.row, size_keys)) or first.row["signature"]
    lines = [
        f"No {' or '.join(size_keys) or 'row'} is preferred, since they did not take turns. "
        f"{leader} got through the most input a second."
    ]
    if "threads" in size_keys:
        lines.append("To pair the threads, add variants=[threads].")
    if list(size_keys) != ["batch_size"] or first.row_stands_in or second.row_stands_in or second.row["variant"]:
        if "batch_size" in size_keys:
            lines.append("To pair the batch sizes, add baseline.batch_size=N.")
        return lines, None
    overrides = [f"baseline.batch_size={second.row['batch_size']}"]
    if second.setting != Setting():
        overrides += [f"baseline.{key}={setting_text(value_of(second.row, key))}" for key in SETTING]
    lines.append(f"To pair it with batch_size={second.row['batch_size']}, the next best:")
    return lines, reproduce_command(first.row["signature"], store, overrides)


def _how_to_export(choice: Choice, store: Store) -> Iterator[str]:
    """Yields the command that exports a choice, if it can be exported and differs from plain PyTorch."""
    row = choice.row
    differs = choice.setting != Setting() or row["variant"] or step_settings(row["config"])
    if row["benchmark"] not in EXPORTABLE or choice.row_stands_in or not differs:
        return
    exports_weights = not benchmark_of(row).is_training
    if exports_weights and row["other_weight_sets"]:
        yield "To export it, first choose among the checkpoint's weights with model.checkpoint_key."
        return
    words = ["bench-runner export", row["signature"]]
    default_benchmark = next(name for name in EXPORTABLE if row["config"]["suite"].get(name) is not None)
    if row["benchmark"] != default_benchmark:
        words.append(f"--benchmark {row['benchmark']}")
    words.append("--out DIR")
    if exports_weights and is_untrained(row):
        words.append("--untrained")
    yield f"For your program: {' '.join(words)}{store_option(store)}"


def _command_for(choice: Choice, store: Store, path_keys: Sequence[str] = ()) -> str:
    """Returns the command that reproduces a choice. It names `path_keys`, which the signature leaves open."""
    row = choice.row
    overrides = []
    if choice.row_stands_in:
        overrides += [f"{key}={setting_text(getattr(baseline_in(row), key))}" for key in SETTING]
    for key in path_keys:
        path = settings_of(row).get(key)
        if path:
            overrides.append(f"{key}={quoted(path)}")
    if choice.row_stands_in:
        changed = row["variant"] or ()
        overrides += [f"{key}={setting_text(value)}" for key, value in choice.variant.items() if key in changed]
    return reproduce_command(row["signature"], store, overrides)


def _code_for(choice: Choice) -> Sequence[str]:
    """Returns the lines of PyTorch that apply a choice."""
    row = choice.row
    if not benchmark_of(row).runs_model:
        return ()
    if choice.setting == Setting() or row["guarded_lines"]:  # A plain trace would bake in what our trace guards.
        return ()
    has_many_shapes = benchmark_of(row).generates or benchmark_of(row).replays_calls
    if has_many_shapes and not choice.setting.optimize.is_eager:  # Its code is for one shape.
        return ()
    usage = Usage(ran_on(row), benchmark_of(row).is_training)
    model_spec = MODELS.spec_or_base(row["config"]["model"]["source"])
    return snippet(choice.setting, usage, model_spec, len(first_input_shape(row)))


def _explain(choice: Choice, rows: Sequence[Row]) -> Iterator[str]:
    """Yields the evidence for a choice, and why no faster row was chosen."""
    row = choice.row
    paired = [other for other in choice.group if other["verdict"]]
    if not choice.is_baseline:
        yield from _speed_evidence(row)
        yield from _check_evidence(row)
    elif paired:
        line = "The default is as good as any: no verified, lossless setting was shown to be faster."
        unclear = sum(other["verdict"] == "inconclusive" for other in paired)
        if unclear:
            line += f" {units.counted(unclear, 'comparison')} could not tell; raise timing.budget_s."
        yield line
    chosen_speedup = 1.0
    if not choice.is_baseline and row["speedup"]:
        chosen_speedup = row["speedup"]
    for other in paired:
        if other["verdict"] == "faster" and not is_trusted(other) and (other["speedup"] or 0) > chosen_speedup:
            yield _why_not(other)
    if row["queued_time_s"] and not choice.row_stands_in:
        yield (
            f"This goes by the latency of one step, {units.seconds(row['time_s'])}. "
            f"With the queue full, a step takes {units.seconds(row['queued_time_s'])}."
        )
    if ran_on(row).has_cuda_switches:
        yield from _switch_advice(rows, row)


def _why_not(row: Row) -> str:
    """Returns why a row is not recommended, and what would change that."""
    gain = f"is {row['speedup']:.2f}x as fast" if row["speedup"] else "ran"
    subject = f"{row['signature']}, {setting_of(row).label()}, {gain}"
    objection = is_verified(row) and objection_to(row)
    if not objection:
        return f"{subject}, but its check is {row['verification'] or 'off'}."
    sentences = [f"{subject}, but {objection.reason}."]
    if objection.remedy:
        sentences.append(objection.remedy)
    if objection.limits:
        sentences.append(f"To take it, add {objection.as_keys()}.")
    return " ".join(sentences)


def _speed_evidence(row: Row) -> Iterator[str]:
    if row["verdict"] == "faster":
        yield f"It is {speedup_text(row)} as fast as {baseline_text([row])}{_memory_clause(row['memory_saved_bytes'])}."
    elif row["baseline_status"] == Status.OOM:
        yield "The baseline does not fit in memory, so there is no speed-up. This is the quickest verified setting."
    else:
        yield "There is no usable baseline to measure against. This is the quickest verified setting."
    if row["break_even_steps"]:
        work = "compiling" if set_up_time_s(row) == row["compile_s"] else "setting up"
        yield f"Its {units.seconds(set_up_time_s(row))} of {work} pay after {break_even_text(row)}."


def _memory_clause(saved_bytes: int | None) -> str:
    if saved_bytes is None:
        return ""
    if saved_bytes == 0:
        return ", in the same memory"
    direction = "less" if saved_bytes > 0 else "more"
    return f", in {units.size(abs(saved_bytes))} {direction} memory"


def _check_evidence(row: Row) -> Iterator[str]:
    if row["float_layers"]:
        yield f"To meet the tolerance it keeps {units.counted(len(row['float_layers']), 'layer')} in float."
    if row.get("verified_steps") and not row["is_baseline"]:
        yield curve_evidence(row)
    if not row["verification"]:
        return
    if row["verified_on"] == DATA_SAMPLES:
        yield _samples_evidence(row)
        return
    verified = "It was verified"
    if row["verified_batch_size"] != row["batch_size"]:
        verified += f" at batch {row['verified_batch_size']}"
    yield f"{verified} on {row['verified_on']}: relative error {row['relative_error']:.1e}."
    agreement = agreement_of(row)
    if row["cosine_similarity"] is None and agreement and agreement.things != "labels":
        yield f"By the measure of its task: {agreement}."
    if row["text_agreement"] is not None:
        yield f"In free decoding: {', '.join(filter(None, [describe_texts(row), describe_true_error(row)]))}."
    if row["cosine_similarity"] is not None:
        quality = quality_text(row)
        if row["label_agreement_with_ties"] != row["label_agreement"]:
            quality += f", and {row['label_agreement_with_ties']:.1%} with near ties"
        yield f"By the measure of its task: {quality}."
    if row["verification"] == "partial":
        yield f"The check was partial: {_why_partial(row)}. The row's warnings say more."


def _samples_evidence(row: Row) -> str:
    closeness = "bit for bit"
    if row["relative_error"]:
        closeness = f"within a relative error of {row['relative_error']:.1e}"
    epochs = "two whole epochs"
    if row["verification"] == "partial":
        epochs = "a part of two epochs"
    return f"It gave the same {row['verified_items']:,} samples in the same order over {epochs}, {closeness}."


def _why_partial(row: Row) -> str:
    if row["unseen_layers"]:
        return f"it could not see {units.counted(len(row['unseen_layers']), 'layer')}"
    if row["verified_items"]:
        return "its samples are few"
    return "it could not see all of it"


def _switch_advice(rows: Sequence[Row], chosen: Row) -> Iterator[str]:
    """Yields what each CUDA switch gives, from a row that differs from the baseline in that switch alone."""
    for switch, (name, sweep) in _SWITCHES.items():
        measured = [
            row
            for row in rows
            if row["verdict"]
            and changed_switches(row) == {switch}
            and setting_of(row).switches[switch]
            and row["input_shape"] == chosen["input_shape"]
        ]
        if measured:
            row = measured[0]
            yield f"{name}: {speedup_text(row)}, {row['verdict']}; check {row['verification'] or 'off'}."
        else:
            yield f"{name} was not measured on its own. To do so, sweep {sweep}."
