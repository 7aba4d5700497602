"""Statistics of timing samples. The unit of replication is the process, not the sample."""

import math
import statistics
from collections.abc import Callable, Sequence

Centre = Callable[[Sequence[float]], float]
_SHORTEST_S = 1e-9  # A coarse clock can read zero, which has no logarithm.


def t_quantile(freedom: float, confidence: float) -> float:
    """The standard errors that a two-sided interval reaches either way."""
    from scipy.special import stdtrit  # which takes a third of a second to import

    return float(stdtrit(freedom, (1 + confidence) / 2))


def ratio_scale_interval(values: Sequence[float], confidence: float) -> tuple[float, float] | None:
    """Student's interval for the geometric mean of independent values. None for a single value."""
    if len(values) < 2:
        return None
    logs = [math.log(max(value, _SHORTEST_S)) for value in values]
    quantile = t_quantile(len(logs) - 1, confidence)
    centre = statistics.fmean(logs)
    reach = quantile * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(centre - reach), math.exp(centre + reach)


def median_with_interval(
    processes: Sequence[Sequence[float]], centre: Centre = statistics.median
) -> tuple[float, float | None, float | None]:
    """The median of all samples, and a 95% interval from the processes' own medians, widened to hold it.

    Samples of one process share its memory layout and its moment, so their spread understates the error.
    Another `centre`, such as the mean, can take the median's place.
    """
    median = centre([sample for samples in processes for sample in samples])
    interval = ratio_scale_interval([centre(samples) for samples in processes], 0.95)
    if interval is None:
        return median, None, None
    low, high = interval
    return median, min(low, median), max(high, median)


def median_uncertainty(samples: Sequence[float]) -> float:
    """Roughly how far, as a share, more samples in the same process could still move its median."""
    ordered = sorted(samples)
    # The ranks of a 95% interval for the median lie 1.96 standard errors of a binomial count from the middle.
    rank = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return (ordered[-1 - rank] - ordered[rank]) / 2 / max(statistics.median(ordered), _SHORTEST_S)


def summarise_times(
    processes: Sequence[Sequence[float]], centre: Centre = statistics.median
) -> dict[str, float | int | None]:
    """Returns the columns that describe the samples of all processes."""
    import numpy  # which planning need not wait for

    pooled = numpy.concatenate(processes)
    median, low, high = median_with_interval(processes, centre)
    return {
        "time_s": median,
        "time_low_s": low,
        "time_high_s": high,
        "time_mean_s": float(pooled.mean()),
        "time_std_s": float(pooled.std(ddof=1)) if len(pooled) > 1 else None,
        "time_min_s": float(pooled.min()),
        "time_max_s": float(pooled.max()),
        "time_p90_s": float(numpy.percentile(pooled, 90)),
        "time_p99_s": float(numpy.percentile(pooled, 99)),
        "samples": len(pooled),
        "processes": len(processes),
    }
