"""The rates of `generate`, from the tokens that each timed call made."""

from collections.abc import Sequence

from bench_runner.core.columns import Figures
from bench_runner.protocol import Generated


def token_columns(generated: Sequence[Generated], call_times: Sequence[float], first_token_s: float) -> Figures:
    """Returns the columns of free decoding. `generated` is of all processes, and may lack some of the calls."""
    calls = list({call["call"]: call for call in generated}.values())
    total_s = sum(call_times[call["call"]] for call in calls)
    further_steps = sum(max(0, call["steps"] - 1) for call in calls)
    further_s = total_s - len(calls) * first_token_s
    refusals = [call["refusal"] for call in calls if call["refusal"]]
    columns: Figures = {
        "tokens_per_s": sum(call["tokens"] for call in calls) / total_s,
        "next_token_s": further_s / further_steps if further_steps and further_s > 0 else None,
    }
    if refusals:
        columns["fast_call_share"] = 1 - len(refusals) / len(calls)
        columns["fallback_reasons"] = list(dict.fromkeys(refusals))
    return columns
