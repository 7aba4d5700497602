"""Gathers a signature's runs and live comparisons, from the store or from someone's parquet file."""

import re
from contextlib import suppress
from pathlib import Path

from bench_runner.comparing.commits import GitFailed, Repository
from bench_runner.comparing.versions import by_commit, measurements
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import checkout_of
from bench_runner.store.comparisons import load_comparisons
from bench_runner.store.rows import signature_rows
from bench_runner.store.selection import select_from_file
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep


def history_of(store: Store, reference: str | None, source: Path | None) -> list[Figures]:
    """A line for each measurement of the signature, in the order of the commits that this folder's git knows."""
    if source:
        from bench_runner.store.parquet.foreign import comparisons_beside  # pyarrow takes a while to import

        rows = select_from_file(source, reference).rows
        signature = _only_signature({row["signature"] for row in rows}, reference or str(source))
        comparisons = comparisons_beside(source)
    elif reference is None:
        raise UsageError("Name a signature. `bench-runner show` lists those of your latest sweep.")
    else:
        signature = _signature_named(store, reference)
        rows = signature_rows(store, signature)
        comparisons = load_comparisons(store, signature)
    lines = measurements(signature, rows, comparisons)
    if not lines:
        raise UsageError(f"{signature} has not run yet, so it has no history.")
    return by_commit(lines, _subjects_of(lines))


def _signature_named(store: Store, reference: str) -> str:
    sweep_or_signature = store.find(reference)
    if isinstance(sweep_or_signature, Sweep):
        experiments = sweep_or_signature.current.values()
        return _only_signature({experiment.signature for experiment in experiments}, reference)
    return sweep_or_signature


def _subjects_of(lines: list[Figures]) -> dict[str, str]:
    """The subject of each of their commits that the current folder's repository has, with ancestors first."""
    commits = {line["git_commit"] for line in lines if re.fullmatch("[0-9a-f]{40,64}", line["git_commit"] or "")}
    top = checkout_of(Path.cwd())
    if commits and top:
        with suppress(GitFailed):
            return Repository(top).in_order(commits)
    return {}


def _only_signature(signatures: set[str], name: str) -> str:
    if len(signatures) != 1:
        listed = f", such as {min(signatures)}" if signatures else ""
        raise UsageError(f"{name} holds {len(signatures)} experiments. Name one by its signature{listed}.")
    return signatures.pop()
