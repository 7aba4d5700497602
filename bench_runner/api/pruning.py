"""The Python function that tidies a store."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from bench_runner.api.calling import StrPath, positive_amount, refresh_tables, warn_about
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.store.pruning.prune import prune as prune_store
from bench_runner.store.store import Store


def prune(
    *, older_than: str | timedelta | None = None, yes: bool = False, output_dir: StrPath = "outputs"
) -> dict[str, Any]:
    """Finds what takes the store's space, and with `yes` removes logs, traces, saved programs and unused snapshots.

    `older_than` is text such as `"30d"`, or a `timedelta`. Returns
    [the object](../guides/pruning.md#in-a-program) of `prune --format json`.
    """
    if not isinstance(yes, bool):
        raise UsageError(f"yes is True or False, not {yes!r}.")
    if not isinstance(older_than, str | timedelta | None):  # A number of days would be taken for seconds.
        raise UsageError(f'older_than needs a unit, as in "30d", not {older_than!r}.')
    age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
    store = Store(Path(output_dir))
    pruning = prune_store(store, positive_amount("older_than", age, units.parse_age), removes=yes)
    if pruning.has_changed_rows:
        refresh_tables(store)
    store.notices += pruning.errors
    warn_about(store)
    return pruning.as_json()
