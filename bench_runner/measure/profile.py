"""The pass that `profile=true` adds, in workers of its own."""

from bench_runner.backends.spec import EagerSpec
from bench_runner.config.baseline import on_one_rank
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
    if factory.options.is_one_pass:  # whose steps differ in size
        return columns, []
    try:
        return columns | _flop_columns(factory, row), []
    except WorkerFailed as failure:
        return columns, [f"The count of FLOPs failed: {failure}"]


def _flop_columns(factory: WorkerFactory, row: Row) -> Figures:
    """Counts on one rank, in eager mode and in float. Compiled code and int8 hide their operators from the counter."""
    in_float = factory.config.precision.model_copy(update={"quantize": None, "float_layers": None})
    config = on_one_rank(factory.config, factory.benchmark, row["threads"])
    config = config.model_copy(update={"optimize": EagerSpec(), "precision": in_float})
    with WorkerFactory(config, factory.benchmark, factory.context) as eager, eager.worker("FLOPs") as worker:
        columns = worker.call(Requests.flops, eager.build)
        items = worker.call(Requests.described)["work_sizes"]["items"]
    columns["flops_per_s"] = columns["flops"] / items * row["throughput"]
    columns["flops"] *= factory.ranks
    return columns
