"""The Python functions that compare runs and commits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas

from bench_runner.api.calling import StrPath, progress_for, reference_and_file, refresh_tables, warn_about
from bench_runner.comparing import bisect as bisecting
from bench_runner.comparing.compare import LiveComparison, budget_for, compare_as_stored
from bench_runner.comparing.comparison import Gate
from bench_runner.comparing.drift import DEFAULT_DRIFT
from bench_runner.comparing.history import history_of
from bench_runner.comparing.sides import GATE_BUDGET_S, CompareOptions, Party
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.core.errors import UsageError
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
    store, lines = Store(Path(output_dir)), [*overrides, *as_overrides(settings)]
    parties = [
        Party(str(name), device, None if checkout is None else Path(checkout), python, ref)
        for name, device, checkout, python, ref in zip((a, b or a), devices, checkouts, pythons, refs, strict=True)
    ]
    terms = CompareOptions(lines, trust, _several(import_from), _several(carry), budget_for(Gate(fail_above)))
    if live:
        planned = _here(LiveComparison.plan(store, parties, terms, Composer()), "compare")
        comparisons = planned.run(store, progress_for(store, progress), fail_above)
        refresh_tables(store, collect_comparisons)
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
    terms = CompareOptions(
        [*overrides, *as_overrides(settings)], trust, _several(import_from), _several(carry), GATE_BUDGET_S
    )
    planned = _here(bisecting.plan_bisect(store, (signature, good, bad), benchmark, terms, Composer()), "bisect")
    result = bisecting.bisect(store, planned, by, progress_for(store, progress))
    refresh_tables(store, collect_comparisons)
    return result.as_json()


def history(
    signature: StrPath, *, source: StrPath | None = None, out: StrPath | None = None, output_dir: StrPath = "outputs"
) -> pandas.DataFrame:
    """Each run and live comparison of a signature, in the order of their commits. `out` gets the charts."""
    from bench_runner.report.html.history_page import write_history_page

    store, (name, file) = Store(Path(output_dir)), reference_and_file(signature, source)
    with reading(file):
        lines = history_of(store, name, file)
        if out is not None:
            write_history_page(lines, Path(out).expanduser())
    warn_about(store)
    return pandas.DataFrame(lines).astype({"started_at": "datetime64[ms, UTC]"})


def _several(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _here(planned: LiveComparison, command: str) -> LiveComparison:
    if not planned.runs_here:
        raise UsageError(f"A live comparison on SLURM prints its result, so run it as `bench-runner {command}`.")
    return planned
