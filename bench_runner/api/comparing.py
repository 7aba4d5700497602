"""The Python functions that compare runs and commits."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas

from bench_runner.api.calling import StrPath, progress_for, reference_and_file, refresh_tables, warn_about
from bench_runner.comparing import bisect as bisecting
from bench_runner.comparing.compare import LiveComparison, budget_for, submit_comparison
from bench_runner.comparing.comparison import Gate
from bench_runner.comparing.drift import DEFAULT_DRIFT
from bench_runner.comparing.history import history_of
from bench_runner.comparing.sides import GATE_BUDGET_S, CompareOptions, Side
from bench_runner.comparing.stored import compare_as_stored
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.run.command import wait_for_result
from bench_runner.store.parquet.comparisons_file import collect_comparisons
from bench_runner.store.selection import reading
from bench_runner.store.store import Store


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
    store = Store(Path(output_dir))
    sides = [
        Side(str(name), device, None if checkout is None else Path(checkout), python, ref)
        for name, device, checkout, python, ref in zip((a, b or a), devices, checkouts, pythons, refs, strict=True)
    ]
    gate = Gate(fail_above, is_strict=fail_above is not None)
    options = CompareOptions(
        overrides=[*overrides, *as_overrides(settings)],
        is_trusted=trust,
        import_from=_as_list(import_from),
        carried=_as_list(carry),
        budget_s=budget_for(gate),
    )
    if live:
        return pandas.DataFrame(_compare_live(store, sides, options, gate, progress))
    comparisons = compare_as_stored(store, sides, options, drift)
    return pandas.DataFrame([comparison.as_line(fail_above) for comparison in comparisons])


def _compare_live(
    store: Store, sides: list[Side], options: CompareOptions, gate: Gate, shows_progress: bool
) -> list[Figures]:
    """Measures here or in a job, and returns each comparison's line."""
    plan = LiveComparison.plan(store, sides, options, Composer())
    listener = progress_for(store, shows_progress)
    if plan.runs_here:
        comparisons = plan.run(store, listener, gate)
        refresh_tables(store, collect_comparisons)
        return [comparison.as_line(gate.limit) for comparison in comparisons]
    _require_waiting(plan, "compare")
    a, b = sides
    words = ["compare", a.name, b.name, "--live", *a.as_flags("a"), *b.as_flags("b")]
    if gate.limit is not None:
        words.append(f"--fail-above={gate.limit * 100:g}%")
    command_line = _command_line(store, words, options)
    outcome = submit_comparison(store, plan, gate, output_format="table", command_line=command_line, listener=listener)
    return wait_for_result(outcome)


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
    """Finds the commit that made it slower or need more memory. Returns the object of `bisect --format json`."""
    if by not in (None, *bisecting.FIGURES):
        raise UsageError(f"by must be time or memory, not {by!r}.")
    store = Store(Path(output_dir))
    options = CompareOptions(
        overrides=[*overrides, *as_overrides(settings)],
        is_trusted=trust,
        import_from=_as_list(import_from),
        carried=_as_list(carry),
        budget_s=GATE_BUDGET_S,
    )
    plan = bisecting.plan_bisect(store, (signature, good, bad), benchmark, options, Composer())
    listener = progress_for(store, progress)
    if plan.runs_here:
        result = bisecting.bisect(store, plan, by, listener)
        refresh_tables(store, collect_comparisons)
        return result.as_json()
    _require_waiting(plan, "bisect")
    flags = [f"--{name}={value}" for name, value in (("by", by), ("benchmark", benchmark)) if value]
    command_line = _command_line(store, ["bisect", signature, good, bad, *flags], options)
    outcome = bisecting.submit_bisect(
        store, plan, by, output_format="table", command_line=command_line, listener=listener
    )
    return wait_for_result(outcome)


def history(
    signature: StrPath, *, source: StrPath | None = None, out: StrPath | None = None, output_dir: StrPath = "outputs"
) -> pandas.DataFrame:
    """Each run and live comparison of a signature, in the order of their commits. `out` gets the charts."""
    from bench_runner.report.html.history_page import write_history_page

    store = Store(Path(output_dir))
    name, file = reference_and_file(signature, source)
    with reading(file):
        lines = history_of(store, name, file)
        if out is not None:
            write_history_page(lines, Path(out).expanduser())
    warn_about(store)
    return pandas.DataFrame(lines).astype({"started_at": "datetime64[ms, UTC]"})


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _require_waiting(plan: LiveComparison, command: str) -> None:
    if not all(experiment.config.launcher.waits for experiment in plan.experiments):
        raise UsageError(
            f"{command}() returns its job's result, so it waits. For launcher.wait=false, run `bench-runner {command}`."
        )


def _command_line(store: Store, words: list[str], options: CompareOptions) -> str:
    """The command that does the same as a call, for `status` and `resume` to show."""
    return shlex.join(["bench-runner", *words, *options.as_words(), f"output_dir={store.root}"])
