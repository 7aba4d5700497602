"""Advice, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from rich.console import Console

from bench_runner.backends.spec import Usage
from bench_runner.config.compose.overrides import quoted
from bench_runner.config.registry import MODELS
from bench_runner.config.setting import SETTING, Setting
from bench_runner.config.variants import first_values, step_settings, typed
from bench_runner.core import tree, units
from bench_runner.core.columns import set_up_time_s
from bench_runner.core.row import Row
from bench_runner.exporting.record import EXPORTABLE
from bench_runner.report.bottleneck import bottlenecks
from bench_runner.report.console import say
from bench_runner.report.fields import quality_text, speedup_text
from bench_runner.report.snippet import snippet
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
from bench_runner.verify.loss import objection_to

_MOST_PRINTED = 24
_SWITCHES = {
    "tf32": ("TF32 everywhere", "precision.tf32=null,true"),
    "cudnn_benchmark": ("cuDNN autotuning", "cudnn_benchmark=false,true"),
}


@dataclass(frozen=True)
class Recommendation:
    heading: str
    lines: list[str]
    command: str | None = None
    code: Sequence[str] = ()


def recommendations(rows: Sequence[Row], store: Store) -> list[Recommendation]:
    found = [Recommendation(heading, lines) for heading, lines in bottlenecks(rows)]

    @cache
    def swept(model: str, benchmark: str) -> list[str]:
        return _sizes([row for row in rows if (row["model"], row["benchmark"]) == (model, benchmark)])

    for advice in advise(rows):
        first, sizes = advice.rows[0], _sizes(advice.rows)
        keys = [] if first["config"]["verify"].get("stage") else swept(first["model"], first["benchmark"])
        name = " ".join([first["model"], *_typed(first, [key for key in keys if key not in sizes]), first["benchmark"]])
        found.append(_recommendation(f"Recommendation for {name} on {first['device_name']}", advice, sizes, store))
    return found


def _recommendation(heading: str, advice: Advice, sizes: Sequence[str], store: Store) -> Recommendation:
    if not advice.choices:
        objections = [_why_not(row) for row in advice.rows if is_verified(row)]
        return Recommendation(heading, ["None: no setting ran, passed its check and loses nothing.", *objections])
    is_open = len(advice.choices) > 1
    compared = [one for one in advice.choices if not is_open or len(one.group) > 1 or one.row["baseline_status"]]
    if not compared:
        lines, command = _open_question(advice, sizes, store)
        return Recommendation(heading, lines, command)
    choice, *others = compared
    if "batch_size" not in sizes and baseline_in(choice.row).batch_size:
        sizes = ["batch_size", *sizes]
    lines = [_instruction(choice, sizes, is_open), *_explain(choice, advice.rows), *_how_to_export(choice, store)]
    for other in others:
        gain = f" It is {speedup_text(other.row)} as fast." * (
            not other.is_baseline and other.row["verdict"] == "faster"
        )
        lines.append(_instruction(other, sizes, is_open) + gain)
    if is_open:
        more, command = _open_question(advice, sizes, store)
        lines += [*more[:-1], f"{more[-1]} {command}"] if command else more
    return Recommendation(heading, lines, *_how_to_apply(choice, store, varying_paths(advice.rows)))


def _sizes(rows: Sequence[Row]) -> list[str]:
    return [
        key for key in _besides_variants(rows) if not tree.is_under(key, (*SETTING, "launcher", "device", "verify"))
    ]


def _instruction(choice: Choice, sizes: Sequence[str], is_open: bool) -> str:
    setting, own = [*filter(None, [typed(choice.variant)]), choice.setting.label()], _typed(choice.row, sizes)
    return (
        f"With {' '.join(own)}, use {' '.join(setting)}." if is_open and own else f"Use {' '.join([*own, *setting])}."
    )


def _open_question(advice: Advice, sizes: Sequence[str], store: Store) -> tuple[list[str], str | None]:
    """Times from different minutes can differ by a third, so they choose nothing. They only say what to pair."""
    first, second, *_ = sorted(advice.choices, key=lambda choice: -choice.rate)
    lines = [
        f"No {' or '.join(sizes) or 'row'} is preferred, since they did not take turns. "
        f"{' '.join(_typed(first.row, sizes)) or first.row['signature']} got through the most input a second."
    ]
    if "threads" in sizes:
        lines.append("To pair the threads, add variants=[threads].")
    if list(sizes) != ["batch_size"] or first.row_stands_in or second.row_stands_in or second.row["variant"]:
        return lines + ["To pair the batch sizes, add baseline.batch_size=N."] * ("batch_size" in sizes), None
    against = [f"baseline.batch_size={second.row['batch_size']}"]
    against += [f"baseline.{key}={setting_text(second.row[key])}" for key in SETTING if second.setting != Setting()]
    lines.append(f"To pair it with batch_size={second.row['batch_size']}, the next best:")
    return lines, reproduce_command(first.row["signature"], store, against)


def print_advice(console: Console, rows: Sequence[Row], store: Store) -> None:
    found = recommendations(rows, store)
    for one in found[:_MOST_PRINTED]:
        say(console, one.heading, "bold")
        for line in one.lines:
            say(console, f"  {line}")
        if one.command:
            _print_how(console, one.command, one.code)
        say(console)
    if len(found) > _MOST_PRINTED:
        say(console, f"`bench-runner report` has the other {len(found) - _MOST_PRINTED} recommendations.\n")


def print_how_to_apply(console: Console, choice: Choice, store: Store) -> None:
    for line in _how_to_export(choice, store):
        say(console, f"  {line}")
    _print_how(console, *_how_to_apply(choice, store))


def _how_to_export(choice: Choice, store: Store) -> Iterator[str]:
    row = choice.row
    differs = choice.setting != Setting() or row["variant"] or step_settings(row["config"])
    if row["benchmark"] in EXPORTABLE and not (choice.row_stands_in or row["own_step"]) and differs:
        if row["other_weight_sets"] and not benchmark_of(row).is_training:
            yield "To export it, first choose among the checkpoint's weights with model.checkpoint_key."
            return
        chosen = [name for name in EXPORTABLE if row["config"]["suite"].get(name) is not None]
        which = f" --benchmark {row['benchmark']}" * (chosen[0] != row["benchmark"])
        untrained = " --untrained" if is_untrained(row) and not benchmark_of(row).is_training else ""
        options = f"{which} --out DIR{untrained}{store_option(store)}"
        yield f"For your program: bench-runner export {row['signature']}{options}"


def _print_how(console: Console, command: str, code: Sequence[str]) -> None:
    say(console, f"  {command}", "cyan")
    for line in code:
        say(console, f"    {line}", "dim")


def _how_to_apply(choice: Choice, store: Store, paths: Sequence[str] = ()) -> tuple[str, Sequence[str]]:
    """The command that reproduces a choice, and its lines of PyTorch. The signature leaves `paths` open."""
    row, setting = choice.row, choice.setting
    overrides = [f"{key}={setting_text(getattr(baseline_in(row), key))}" for key in SETTING if choice.row_stands_in]
    overrides += [f"{key}={quoted(path)}" for key in paths if (path := settings_of(row).get(key))]
    if choice.row_stands_in:
        overrides += [f"{key}={setting_text(choice.variant[key])}" for key in row["variant"] or ()]
    is_plain = setting == Setting()
    usage, model = (
        Usage(ran_on(row), benchmark_of(row).is_training),
        MODELS.spec_or_base(row["config"]["model"]["source"]),
    )
    # A plain trace would bake in what ours guards.
    code = () if is_plain or row["guarded_lines"] else snippet(setting, usage, model, len(first_input_shape(row)))
    return reproduce_command(row["signature"], store, overrides), code


def _besides_variants(rows: Sequence[Row]) -> list[str]:
    """The keys that tell the rows apart and are no part of their setting."""
    variants = tuple({key for row in rows for key in first_values(row["config"])})
    return [key for key in varying_choices(rows) if not tree.is_under(key, variants)]


def _typed(row: Row, keys: Sequence[str]) -> list[str]:
    settings = settings_of(row)
    return [f"{key}={setting_text(settings[key])}" for key in keys if settings.get(key) is not None]


def _explain(choice: Choice, rows: Sequence[Row]) -> Iterator[str]:
    row, others = choice.row, [row for row in choice.group if row["verdict"]]
    if choice.is_baseline and others:
        unclear = sum(other["verdict"] == "inconclusive" for other in others)
        more = f" {units.counted(unclear, 'comparison')} could not tell; raise timing.budget_s." if unclear else ""
        yield f"The default is as good as any: no verified, lossless setting was shown to be faster.{more}"
    elif not choice.is_baseline:
        yield from _evidence(row)
    for other in others:
        chosen_speedup = 1 if choice.is_baseline else row["speedup"] or 1
        if other["verdict"] == "faster" and not is_trusted(other) and other["speedup"] > chosen_speedup:
            yield _why_not(other)
    if row["queued_time_s"] and not (choice.is_baseline and not row["is_baseline"]):
        yield (
            f"This goes by the latency of one step, {units.seconds(row['time_s'])}. "
            f"With the queue full, a step takes {units.seconds(row['queued_time_s'])}."
        )
    if ran_on(row).has_cuda_switches:
        yield from _switch_advice(rows, row)


def _why_not(row: Row) -> str:
    gain = f"is {row['speedup']:.2f}x as fast" if row["speedup"] else "ran"
    name = f"{row['signature']}, {setting_of(row).label()}, {gain}"
    if not is_verified(row) or not (objection := objection_to(row)):
        return f"{name}, but its check is {row['verification'] or 'off'}."
    how = f"To take it, add {objection.as_keys()}." if objection.limits else ""
    return " ".join(filter(None, [f"{name}, but {objection.reason}.", objection.remedy, how]))


def _evidence(row: Row) -> Iterator[str]:
    if row["verdict"] == "faster":
        saved = row["memory_saved_bytes"]
        memory = f"{units.size(abs(saved))} {'less' if saved > 0 else 'more'} memory" if saved else "the same memory"
        yield f"It is {speedup_text(row)} as fast as {baseline_text([row])}{f', in {memory}' * (saved is not None)}."
    elif row["baseline_status"] == Status.OOM:
        yield "The baseline does not fit in memory, so there is no speed-up. This is the quickest verified setting."
    else:
        yield "There is no usable baseline to measure against. This is the quickest verified setting."
    if row["break_even_steps"]:
        work = "compiling" if set_up_time_s(row) == row["compile_s"] else "setting up"
        yield f"Its {units.seconds(set_up_time_s(row))} of {work} pay after {row['break_even_steps']:,} steps."
    if row["float_layers"]:
        yield f"To meet the tolerance it keeps {units.counted(len(row['float_layers']), 'layer')} in float."
    if row["verification"]:
        smaller = f" at batch {row['verified_batch_size']}" if row["verified_batch_size"] != row["batch_size"] else ""
        yield f"It was verified{smaller} on {row['verified_on']}: relative error {row['relative_error']:.1e}."
        if row["cosine_similarity"] is not None:
            with_ties = row["label_agreement_with_ties"]
            ties = f", and {with_ties:.1%} with near ties" if with_ties != row["label_agreement"] else ""
            yield f"By the measure of its task: {quality_text(row)}{ties}."
        if row["verification"] == "partial":
            unseen = row["unseen_layers"]
            what = units.counted(len(unseen), "layer") if unseen else "all of it"
            cause = "its samples are few" if row["verified_items"] and not unseen else f"it could not see {what}"
            yield f"The check was partial: {cause}. The row's warnings say more."


def _switch_advice(rows: Sequence[Row], chosen: Row) -> Iterator[str]:
    """Only from rows that differ from the baseline in that switch alone."""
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
