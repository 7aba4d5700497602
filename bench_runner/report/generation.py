"""The figures of free decoding, in words."""

from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.tuning.batches import LargerBatch
from bench_runner.tuning.limits import p99_latency_s


def rates_text(row: Row) -> str:
    """Returns how the row decoded, and how fast."""
    figures = []
    if row["first_token_s"]:
        figures.append(f"the first token after {units.seconds(row['first_token_s'])}")
    figures.append(f"{units.rate(row['tokens_per_s'] or 0)} tokens a second")
    if row["realtime_factor"]:
        figures.append(f"{units.rate(row['realtime_factor'])} times real time")
    return f"Decoding {row['decoding']}: {', '.join(figures)}."


def batch_lines(batches: Sequence[LargerBatch]) -> Iterator[str]:
    """Yields what each larger batch gave, and how to use the best."""
    for batch in batches:
        subject = f"{batch.name} with batch_size={batch.row['batch_size']}"
        if batch.beyond:
            yield f"{subject} does not do: {batch.row['error'] or batch.beyond}"
        else:
            latency = units.seconds(p99_latency_s(batch.row))
            yield f"{subject} had {batch.gain:.1f} times its throughput in one quick probe, at up to {latency} a call."
    better = [batch.row["batch_size"] for batch in batches if batch.is_better]
    if better:
        yield (
            f"If your program can wait for a batch, give its pipeline batch_size={better[-1]}. "
            "Add that here too, for the fastest setting and the speed-up at that size."
        )
