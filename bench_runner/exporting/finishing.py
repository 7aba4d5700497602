"""The last step of writing a folder: it is left with its weights once, and with only the code that it uses."""

from pathlib import Path

from bench_runner.exporting import support


def finish(folder: Path) -> None:
    from bench_runner.exporting.shared_weights import share_weights  # with NumPy, which few commands need

    share_weights(folder)
    support.keep_only_used(folder)
