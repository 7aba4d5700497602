"""Prints each row's verification in full."""

from collections.abc import Sequence

from rich.console import Console

from bench_runner.core.row import Row
from bench_runner.report.console import say
from bench_runner.status import Status
from bench_runner.verify.checks.agreement import agreement_of


def print_checks(console: Console, rows: Sequence[Row]) -> None:
    for row in rows:
        say(console, f"precision={row['precision']} optimize={row['optimize']}: {_outcome(row)}", "bold")
        if row["relative_error"] is None:
            continue
        say(console, f"  shape {row['output_shape']}, from {row['output_min']:.4g} to {row['output_max']:.4g}")
        say(console, f"  difference: {_difference(row)}")
        error = f"{row['relative_error']:.2e} of {row['tolerance']:g} allowed"
        say(console, f"  relative error {error}, on {row['verified_on']}")
        agreement = agreement_of(row)
        if agreement:
            say(console, f"  {agreement}")
    say(console)


def _outcome(row: Row) -> str:
    if row["verification"]:
        return row["verification"]
    return "the reference" if row["status"] == Status.OK else row["status"]


def _difference(row: Row) -> str:
    text = f"max {row['max_abs_diff']:.2e}, mean {row['mean_abs_diff']:.2e}"
    if not row["relative_error"]:
        return f"{text}, identical"
    if row["snr_db"] is not None:
        return f"{text}, SNR {row['snr_db']:z.1f} dB"
    return text
