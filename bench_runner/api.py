"""The Python functions. docs/python.md describes them.

Settings are overrides as on the command line, or keywords: `batch_size=[1, 8]` sweeps, and `timing={"warmup": 3}`
sets a key of a section. A wrong one raises UsageError. An experiment that fails is a row, not an exception.
"""

import io
import math
import shlex
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from bench_runner import units
from bench_runner.analysis.comparison import Gate
from bench_runner.analysis.drift import DEFAULT_DRIFT
from bench_runner.analysis.tuning import Limits
from bench_runner.cli import tune as tune_command
from bench_runner.config.output_dir import output_dir_of
from bench_runner.errors import BenchError, UsageError
from bench_runner.files.atomic import refuse_unusable
from bench_runner.launch.listener import Listener
from bench_runner.launch.slurm.follow import follow, until_ended
from bench_runner.plan.compose.composer import Composer
from bench_runner.plan.compose.keywords import as_overrides, spell
from bench_runner.plan.experiment import Plan
from bench_runner.plan.planner import Planner
from bench_runner.report import claims
from bench_runner.report.progress import Progress
from bench_runner.report.text import printable
from bench_runner.store.parquet.arrow_tables import results_table
from bench_runner.store.parquet.collect import refresh
from bench_runner.store.parquet.comparisons_file import collect_comparisons
from bench_runner.store.parquet.index import whole_table
from bench_runner.store.parquet.ownership import NotOurs
from bench_runner.store.rows import Row, sweep_rows
from bench_runner.store.selection import name_and_file, reading, select, select_from_file
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.swept import extra_columns
from bench_runner.workflows import bisect as bisecting
from bench_runner.workflows import check as checking
from bench_runner.workflows import export as exporting
from bench_runner.workflows import sweep as sweeps
from bench_runner.workflows.compare import LiveComparison, budget_for, compare_as_stored
from bench_runner.workflows.fit import fit_here, plan_fit
from bench_runner.workflows.history import history_of
from bench_runner.workflows.importing import import_file
from bench_runner.workflows.parties import GATE_BUDGET_S, Party, Terms
from bench_runner.workflows.reproduce import find_originals, plan_replay
from bench_runner.workflows.sweep import INTERRUPTED
from bench_runner.workflows.tune.running import submit_tuning, tune_here
from bench_runner.workflows.tune.search import Search, Wishes
from bench_runner.workflows.tune.stored import answer_of

if TYPE_CHECKING:
    from torch import nn

StrPath = str | PathLike[str]


def sweep(
    *overrides: str, config_dir: StrPath | None = None, progress: bool = True, **settings: Any
) -> pandas.DataFrame:
    """Runs every combination of the settings, and returns their rows as results.parquet has them."""
    lines = [*overrides, *as_overrides(settings)]
    return _run(Planner(_composer(config_dir), lines, multirun=True).plan(), ["-m", *lines], progress)


def benchmark(
    module: "nn.Module",
    example: Any,
    *overrides: str,
    task: str = "generic",
    keep_values: bool = False,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Sweeps a copy of a module, with its weights.

    `example` is its input, several of them, or a shape such as `("batch", 3, "chunk", "chunk")`. A tensor's first
    axis is the batch. Outputs are verified on its values. Steps are timed on noise of its shapes and types, unless
    `keep_values` is set or it holds more than tensors.
    """
    from bench_runner.models.examples.describing import describe_example
    from bench_runner.models.pickled import save_module

    lines = [*overrides, *as_overrides(settings)]
    folder = Store(output_dir_of(lines)).modules_dir
    described, batch_size, values = describe_example(example, keep_values, folder)
    file = save_module(module, folder)
    model = {"target": None, "pickle": file, "label": type(module).__name__, "task": task}
    own = [
        "model=custom",
        *as_overrides({"model": model, "batch_size": batch_size}),
        *(f"model.{key}={spell(value, 'example')}" for key, value in described.items()),
    ]
    if values and not any(line.lstrip("+").startswith(("data=", "verify.input=")) for line in lines):
        own += as_overrides({"verify": {"input": values}})
    return sweep(*own, *lines, config_dir=config_dir, progress=progress)


def reproduce(
    reference: str | None,
    *overrides: str,
    source: StrPath | None = None,
    snapshot: bool = False,
    trust: bool = False,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Runs a signature or a sweep again, from the store or from the parquet file `source`, and returns the new rows."""
    lines = [*overrides, *as_overrides(settings)]
    originals = find_originals(Store(output_dir_of(lines)), reference, None if source is None else Path(source), trust)
    plan = plan_replay(Planner(_composer(config_dir), lines, multirun=True), originals, snapshot)
    return _run(plan, ["reproduce", *filter(None, [reference]), "-m", *lines], progress)


def tune(
    *overrides: str,
    max_memory: int | str | None = None,
    max_latency: float | str | None = None,
    over: str = "batch_size",
    step: int | None = None,
    max_size: int | None = None,
    max_error: float | None = None,
    min_snr: float | str | None = None,
    min_agreement: float | str | None = None,
    budget: float | str | None = None,
    out: StrPath | None = None,
    untrained: bool = False,
    keep_samples: bool = False,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Finds the fastest way to run a model within the limits, and confirms it. Returns the rows of its probes.

    The limits are bytes, seconds, decibels and a share of one, or text such as "8GiB", "50ms", "40dB" and "99%".
    `is_best` marks the row that confirmed the answer, and `attrs` has the object of `tune --format json`. With `out`,
    the answer is exported into that folder.
    """
    if over not in ("batch_size", "chunk_size"):
        raise UsageError(f"over must be batch_size or chunk_size, not {over!r}.")
    lines = [*overrides, *as_overrides(settings)]
    limits = Limits(
        _amount("max_memory", max_memory, units.parse_size), _amount("max_latency", max_latency, units.parse_seconds)
    )
    wishes = Wishes(
        *(limits, over, _whole("step", step), _whole("max_size", max_size)),
        _amount("max_error", max_error, units.parse_number),
        _amount("min_snr", min_snr, units.parse_decibels),
        _amount("min_agreement", min_agreement, units.parse_part),
        _amount("budget", budget, units.parse_seconds),
        None if out is None else str(Path(out).expanduser().absolute()),
        untrained,
        keep_samples,
    )
    search = Search.plan(_composer(config_dir), lines, wishes)
    command = shlex.join(["bench-runner", "tune", *lines, *wishes.as_options()])
    store, exported = Store(search.config.output_dir), {}
    if wishes.out:
        refuse_unusable(Path(wishes.out))
    with _progress(store, progress) as listener:
        if search.config.launcher.runs_here:
            with tune_here(store, search, command, listener) as tuned:
                own = tuned.sweep
                if wishes.out and (record := tuned.export(listener, claims.page)):
                    exported = {"export": claims.export_as_json(record, Path(wishes.out))}
        else:
            own = submit_tuning(store, search, command, listener, tune_command.run_in_job).sweep
            if search.config.launcher.waits:
                deque(until_ended(own, Activity.of(own), lambda states: None), maxlen=0)
    _refresh(store)
    if (answer := answer_of(own)) is None and search.config.launcher.waits:
        raise BenchError(f"The job of sweep {own.id} ended without an answer. See: bench-runner logs {own.id}")
    frame = _frame(store, sweep_rows(store, own))
    frame["is_best"] = frame.run_id.isin([answer["best"]["run_id"]] if answer and answer["best"] else [])
    for name, value in ((answer or {"sweep_id": own.id}) | exported).items():
        frame.attrs[name] = value
    return frame


def fit(
    *overrides: str,
    max_memory: int | str | None = None,
    config_dir: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> pandas.DataFrame:
    """Predicts each benchmark's peak memory from small probes. The columns are the keys of `fit --format json`."""
    lines, limit = [*overrides, *as_overrides(settings)], _amount("max_memory", max_memory, units.parse_size)
    plan = plan_fit(_composer(config_dir), lines)
    if not plan.config.launcher.runs_here:
        raise UsageError("A prediction on SLURM prints its result, so run it as `bench-runner fit`.")
    store, options = Store(plan.config.output_dir), [f"--max-memory={limit:.0f}B"] if limit else []
    with _progress(store, progress) as listener:
        command = shlex.join(["bench-runner", "fit", *lines, *options])
        fits = fit_here(store, plan.experiments, limit and int(limit), command, listener)
    _refresh(store)
    return pandas.DataFrame(list(map(asdict, fits)))


def export(
    signature: str,
    out: StrPath,
    *overrides: str,
    benchmark: str | None = None,
    untrained: bool = False,
    keep_samples: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Writes a folder that runs without bench-runner. Returns the object of `export --format json`."""
    lines, folder = [*overrides, *as_overrides(settings)], Path(out).expanduser()
    store = Store(output_dir_of(lines))
    row = exporting.row_to_export(store, signature, benchmark)
    with _progress(store, progress) as listener:
        options = exporting.ExportOptions(untrained, keep_samples)
        return claims.export_as_json(
            exporting.export(store, row, folder, lines, listener, claims.page, options), folder
        )


def check(folder: StrPath, *overrides: str, progress: bool = True, **settings: Any) -> dict[str, Any]:
    """Verifies and times an export on this machine. `holds` says whether its claim does."""
    lines = [*overrides, *as_overrides(settings)]
    with _progress(Store(output_dir_of(lines)), progress) as listener:
        return claims.check_as_json(checking.check(Path(folder), lines, listener))


def load(
    reference: StrPath | None = None, *, source: StrPath | None = None, output_dir: StrPath = "outputs"
) -> pandas.DataFrame:
    """The rows of a sweep, a signature or a parquet file, or with none of them those of the whole store.

    With `source`, a sweep or a signature is taken from that file.
    """
    store, (name, file) = Store(Path(output_dir)), _name_and_file(reference, source)
    if file:
        with reading(file):
            return _frame(store, select_from_file(file, name).rows)
    if name is None and (table := whole_table(store)) is not None:
        _warn(store)
        frame: pandas.DataFrame = table.to_pandas(split_blocks=False, self_destruct=True)
        return frame
    return _frame(store, select(store, name, everything=name is None).rows)


def compare(
    a: StrPath,
    b: StrPath | None = None,
    *overrides: str,
    live: bool = False,
    fail_above: float | None = None,
    drift: float = DEFAULT_DRIFT,
    devices: tuple[str | None, str | None] = (None, None),
    checkouts: tuple[StrPath | None, StrPath | None] = (None, None),
    pythons: tuple[str | None, str | None] = (None, None),
    refs: tuple[str | None, str | None] = (None, None),
    import_from: str | Sequence[str] = (),
    carry: str | Sequence[str] = (),
    trust: bool = False,
    progress: bool = True,
    output_dir: StrPath = "outputs",
    **settings: Any,
) -> pandas.DataFrame:
    """B against A, which B defaults to. With `fail_above=0.05`, `gate` is "passed", "failed" or "undecided"."""
    store, lines = Store(Path(output_dir)), [*overrides, *as_overrides(settings)]
    parties = [
        Party(str(name), device, None if checkout is None else Path(checkout), python, ref)
        for name, device, checkout, python, ref in zip((a, b or a), devices, checkouts, pythons, refs, strict=True)
    ]
    terms = Terms(lines, trust, _several(import_from), _several(carry), budget_for(Gate(fail_above)))
    if live:
        planned = _here(LiveComparison.plan(store, parties, terms, Composer()), "compare")
        comparisons = planned.run(store, _progress(store, progress), fail_above)
        _refresh(store, collect_comparisons)
    else:
        comparisons = compare_as_stored(store, parties, terms, drift)
    return pandas.DataFrame([comparison.as_line(fail_above) for comparison in comparisons])


def bisect(
    signature: str,
    good: str,
    bad: str,
    *overrides: str,
    by: str | None = None,
    benchmark: str | None = None,
    import_from: str | Sequence[str] = (),
    carry: str | Sequence[str] = (),
    trust: bool = False,
    progress: bool = True,
    output_dir: StrPath = "outputs",
    **settings: Any,
) -> dict[str, Any]:
    """Finds the commit that made it slower or hungrier. Returns the object of `bisect --format json`."""
    if by not in (None, *bisecting.FIGURES):
        raise UsageError(f"by must be time or memory, not {by!r}.")
    store = Store(Path(output_dir))
    terms = Terms([*overrides, *as_overrides(settings)], trust, _several(import_from), _several(carry), GATE_BUDGET_S)
    planned = _here(bisecting.plan_bisect(store, (signature, good, bad), benchmark, terms, Composer()), "bisect")
    result = bisecting.bisect(store, planned, by, _progress(store, progress))
    _refresh(store, collect_comparisons)
    return result.as_json()


def history(
    signature: StrPath, *, source: StrPath | None = None, out: StrPath | None = None, output_dir: StrPath = "outputs"
) -> pandas.DataFrame:
    """Each run and live comparison of a signature, in the order of their commits. `out` gets the charts."""
    from bench_runner.report.html.history_page import write_history_page

    store, (name, file) = Store(Path(output_dir)), _name_and_file(signature, source)
    with reading(file):
        lines = history_of(store, name, file)
        if out is not None:
            write_history_page(lines, Path(out).expanduser())
    _warn(store)
    return pandas.DataFrame(lines).astype({"started_at": "datetime64[ms, UTC]"})


def import_results(file: StrPath, *, output_dir: StrPath = "outputs") -> dict[str, Any]:
    """Merges someone else's results.parquet into the store. Returns the object of `import --format json`."""
    merged = import_file(store := Store(Path(output_dir)), Path(file))
    _refresh(store)
    _refresh(store, collect_comparisons)
    _warn(store)
    return asdict(merged)


def write_report(
    reference: StrPath | None = None,
    out: StrPath = "report.html",
    *,
    source: StrPath | None = None,
    output_dir: StrPath = "outputs",
) -> Path:
    """Of a sweep, a signature or a parquet file. Default: your latest sweep."""
    from bench_runner.report.html import page

    path, (name, file) = Path(out).expanduser(), _name_and_file(reference, source)
    store = Store(Path(output_dir), file)
    with reading(file):
        page.write_report(store, select_from_file(file, name, with_samples=True) if file else select(store, name), path)
    return path


def _name_and_file(reference: StrPath | None, source: StrPath | None) -> tuple[str | None, Path | None]:
    return name_and_file([] if reference is None else [str(reference)], None if source is None else Path(source))


def _several(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _here(planned: LiveComparison, command: str) -> LiveComparison:
    if not planned.runs_here:
        raise UsageError(f"A live comparison on SLURM prints its result, so run it as `bench-runner {command}`.")
    return planned


def _composer(config_dir: StrPath | None) -> Composer:
    return Composer([] if config_dir is None else [Path(config_dir)])


def _progress(store: Store, is_shown: bool) -> Progress:
    return Progress(sys.stderr if is_shown else io.StringIO(), store)


def _run(plan: Plan, words: list[str], is_shown: bool) -> pandas.DataFrame:
    store = Store(plan.config.output_dir)
    for warning in plan.warnings:
        warnings.warn(printable(warning), stacklevel=3)
    if plan.config.dry_run:
        return _frame(store, sweeps.dry_run(store, plan, Listener())[0])
    with _progress(store, is_shown) as progress:
        outcome = sweeps.start(store, plan, shlex.join(["bench-runner", *words]), progress)
        if outcome.submission and plan.config.launcher.waits:
            follow(store, outcome.sweep, progress, lambda states: None, outcome.submission.jobs)
    _refresh(store)
    if outcome.stopped_by:
        rest = f"{outcome.stopped_by} To run the rest: bench-runner resume {outcome.sweep.id}"
        raise KeyboardInterrupt(rest) if outcome.stopped_by == INTERRUPTED else BenchError(rest)
    frame = _frame(store, sweep_rows(store, outcome.sweep))
    frame.attrs["sweep_id"] = outcome.sweep.id
    return frame


def _refresh(store: Store, update: Callable[[Store], None] = refresh) -> None:
    try:
        update(store)
    except NotOurs as error:
        store.notices.append(str(error))


def _amount(name: str, value: float | str | None, parse: Callable[[str], float]) -> Any:
    """A number, or text with its unit."""
    try:
        amount = parse(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"{name}: {error}.") from None
    if amount is not None and (isinstance(amount, bool) or not isinstance(amount, Real) or not 0 < amount < math.inf):
        raise UsageError(f"{name} must be a number above zero, not {value!r}.")
    return amount


def _whole(name: str, value: int | None) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
        raise UsageError(f"{name} must be a whole number from 1, not {value!r}.")
    return value and int(value)


def _warn(store: Store, depth: int = 3) -> None:
    for message in store.warnings:
        warnings.warn(printable(message), stacklevel=depth)


def _frame(store: Store, rows: list[Row]) -> pandas.DataFrame:
    _warn(store, 4)
    frame: pandas.DataFrame = results_table(rows, extra_columns(rows).values()).to_pandas()
    return frame
