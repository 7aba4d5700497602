"""The pass that `profile=true` adds, in workers of its own."""

from typing import Any

from bench_runner.experiment.baseline import on_one_rank
from bench_runner.experiment.config import Optimize
from bench_runner.launch.subject import Subject
from bench_runner.launch.workers import WorkerFailed

_STEPS, _LONG_STEP_S = 3, 1.0


def profile(subject: Subject, own: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Columns and warnings. `own` has the figures of the timed steps, and nothing that fails here costs it those."""
    values: dict[str, Any] = {}
    trace = f"{subject.site.log.with_suffix('')}.{subject.benchmark}.trace.json"
    # Compiled code hides its operators from the counter.
    eager = on_one_rank(subject.config, subject.benchmark, own["threads"]).model_copy(update={"optimize": Optimize()})
    try:
        with subject.worker("profile") as worker:
            steps = 1 if own["time_s"] > _LONG_STEP_S else _STEPS
            values |= worker.call("profile", **subject.request, steps=steps, trace=trace) | {"trace": trace}
        if not subject.options.is_one_pass:  # whose steps differ in size
            with Subject(eager, subject.benchmark, subject.site) as plain, plain.worker("FLOPs") as worker:
                values |= worker.call("flops", **plain.request)
                values["flops_per_s"] = values["flops"] / worker.call("facts")["items"] * own["throughput"]
            values["flops"] *= subject.ranks
    except WorkerFailed as failure:
        return values, [f"The {'count of FLOPs' if values else 'profile'} failed: {failure}"]
    return values, []
