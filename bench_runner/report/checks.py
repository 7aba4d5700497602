"""Each row's verification, in full."""

from collections.abc import Sequence

from rich.console import Console

from bench_runner.core.row import Row
from bench_runner.report.console import say


def print_checks(console: Console, rows: Sequence[Row]) -> None:
    for row in rows:
        outcome = row["verification"] or ("the reference" if row["status"] == "ok" else row["status"])
        say(console, f"precision={row['precision']} optimize={row['optimize']}: {outcome}", "bold")
        if row["relative_error"] is None:
            continue
        difference = f"max {row['max_abs_diff']:.2e}, mean {row['mean_abs_diff']:.2e}"
        if not row["relative_error"]:
            difference += ", identical"
        elif row["snr_db"] is not None:
            difference += f", SNR {row['snr_db']:z.1f} dB"
        say(console, f"  shape {row['output_shape']}, from {row['output_min']:.4g} to {row['output_max']:.4g}")
        say(console, f"  difference: {difference}")
        say(
            console,
            f"  relative error {row['relative_error']:.2e} of {row['tolerance']:g} allowed, on {row['verified_on']}",
        )
    say(console)
