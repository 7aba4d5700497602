"""The pass that `profile=true` adds, in workers of its own."""

from bench_runner.backends.spec import EagerSpec
from bench_runner.config.baseline import on_one_rank
from bench_runner.core.columns import Figures
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed

_STEPS, _LONG_STEP_S = 3, 1.0


def profile(subject: WorkerFactory, own: Figures) -> tuple[Figures, list[str]]:
    """Columns and warnings. `own` has the figures of the timed steps, and nothing that fails here costs it those."""
    values: Figures = {}
    trace = f"{subject.site.log.with_suffix('')}.{subject.benchmark}.trace.json"
    # Compiled code and int8 hide their operators from the counter.
    in_float = subject.config.precision.model_copy(update={"quantize": None, "float_layers": None})
    one = on_one_rank(subject.config, subject.benchmark, own["threads"])
    eager = one.model_copy(update={"optimize": EagerSpec(), "precision": in_float})
    try:
        with subject.worker("profile") as worker:
            steps = 1 if own["time_s"] > _LONG_STEP_S else _STEPS
            values |= worker.call(Requests.profile, subject.build, steps=steps, trace=trace) | {"trace": trace}
        if not subject.options.is_one_pass:  # whose steps differ in size
            with WorkerFactory(eager, subject.benchmark, subject.site) as plain, plain.worker("FLOPs") as worker:
                values |= worker.call(Requests.flops, plain.build)
                values["flops_per_s"] = (
                    values["flops"] / worker.call(Requests.described)["workload"]["items"] * own["throughput"]
                )
            values["flops"] *= subject.ranks
    except WorkerFailed as failure:
        return values, [f"The {'count of FLOPs' if values else 'profile'} failed: {failure}"]
    return values, []
