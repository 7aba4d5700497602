"""The pass that `profile=true` adds, in workers of its own."""

from bench_runner.core.columns import Figures
from bench_runner.core.row import Row
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed

_STEPS = 3
_LONG_STEP_S = 1.0  # above which one step is enough


def profile(factory: WorkerFactory, row: Row) -> tuple[Figures, list[str]]:
    """Returns columns and warnings. `row` has the figures of the timed steps, and a failure here only warns."""
    trace = f"{factory.context.log.with_suffix('')}.{factory.benchmark}.trace.json"
    steps = 1 if row["time_s"] > _LONG_STEP_S else _STEPS
    try:
        with factory.worker("profile") as worker:
            columns = worker.call(Requests.profile, factory.build, steps=steps, trace=trace) | {"trace": trace}
    except WorkerFailed as failure:
        return {}, [f"The profile failed: {failure}"]
    return columns, []
