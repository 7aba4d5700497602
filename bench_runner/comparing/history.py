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
    """In the order of the commits, as far as the current folder's repository knows them."""
    if source:
        from bench_runner.store.parquet.foreign import comparisons_beside  # pyarrow takes a while to import

        rows = select_from_file(source, reference).rows
        signature = _the_one({row["signature"] for row in rows}, reference or str(source))
        comparisons = comparisons_beside(source)
    elif reference is None:
        raise UsageError("Name a signature. `bench-runner show` lists those of your latest sweep.")
    else:
        found = store.find(reference)
        signature = (
            _the_one({one.signature for one in found.experiments}, reference) if isinstance(found, Sweep) else found
        )
        rows, comparisons = signature_rows(store, signature), load_comparisons(store, signature)
    if not (lines := measurements(signature, rows, comparisons)):
        raise UsageError(f"{signature} has not run yet, so it has no history.")
    commits, subjects = (
        {line["git_commit"] for line in lines if re.fullmatch("[0-9a-f]{40,64}", line["git_commit"] or "")},
        {},
    )
    if commits and (top := checkout_of(Path.cwd())):
        with suppress(GitFailed):
            subjects = Repository(top).in_order(commits)
    return by_commit(lines, subjects)


def _the_one(signatures: set[str], name: str) -> str:
    if len(signatures) != 1:
        listed = f", such as {min(signatures)}" if signatures else ""
        raise UsageError(f"{name} holds {len(signatures)} experiments. Name one by its signature{listed}.")
    return signatures.pop()
