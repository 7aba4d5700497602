"""What most commands do for the store once they have done their work."""

import sys
from collections.abc import Callable

from bench_runner.core.atomic import CannotWrite
from bench_runner.report.console import make_console, say
from bench_runner.store.store import Store


def warn_of_damage(store: Store) -> None:
    for message in store.warnings:
        say(make_console(sys.stderr), f"warning: {message}", "yellow")


def refresh_comparisons(store: Store) -> None:
    from bench_runner.store.parquet.comparisons_file import collect_comparisons

    _update_or_warn(collect_comparisons, store)


def refresh_parquet(store: Store) -> bool:
    """Updates the parquet files. Returns False, after a warning, if they cannot be written."""
    from bench_runner.store.parquet.collect import refresh  # pyarrow takes a while to import

    return _update_or_warn(refresh, store)


def _update_or_warn(update: Callable[[Store], None], store: Store) -> bool:
    try:
        update(store)
    except CannotWrite as error:
        say(make_console(sys.stderr), f"warning: {error} `bench-runner collect` rebuilds it.", "yellow")
        return False
    return True
