"""Counts the tokenizer or processor in an export's claim, since the user's program runs it either way."""

from bench_runner.core.columns import Figures


def preparation_share(figures: Figures) -> float:
    """Returns the preparation's time over that of the original model, from a claim."""
    preparation_s = figures.get("preparation_s") or 0.0
    return float(preparation_s / (figures["baseline_time_s"] - preparation_s))


def with_preparation(speed: Figures, share: float) -> Figures:
    """Returns the figures with that share of the original model's time added to both sides.

    The model's own speed-up becomes `model_speedup`. Those in `by_size` stay the model's own.
    """
    if not share:
        return speed

    def of_both(speedup: float | None) -> float | None:
        return speedup and (1 + share) / (1 / speedup + share)

    preparation_s = share * speed["baseline_time_s"]
    whole: Figures = speed | {name: of_both(speed[name]) for name in ("speedup", "speedup_low", "speedup_high")}
    if speed.get("realtime_factor"):
        whole["realtime_factor"] *= speed["time_s"] / (speed["time_s"] + preparation_s)
    return whole | {
        "model_speedup": speed["speedup"],
        "preparation_s": preparation_s,
        "time_s": speed["time_s"] + preparation_s,
        "baseline_time_s": speed["baseline_time_s"] + preparation_s,
        "improvement_percent": 100 * (1 - 1 / whole["speedup"]),
    }
