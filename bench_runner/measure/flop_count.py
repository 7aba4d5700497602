"""Gets a row its FLOPs, from one more step that is neither timed nor part of the memory's peak."""

from collections.abc import Iterator
from contextlib import contextmanager

from bench_runner.backends.spec import EagerSpec
from bench_runner.config.baseline import on_one_rank
from bench_runner.core.columns import Figures
from bench_runner.protocol import Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.store.record import Result


class FlopCount:
    """The count for one benchmark of one experiment. If it fails, the row only lacks its columns."""

    def __init__(self, factory: WorkerFactory) -> None:
        self._factory = factory
        self._columns: Figures = {}
        self._items = 1  # of the counted step
        self._failure: str | None = None
        config = factory.config
        is_probe = config.save_allocations or bool(config.verify.stage)  # A search has better uses for its budget.
        has_one_step = factory.options.runs_model and not factory.options.is_one_pass
        if factory.options.generates and factory.options.replays_calls:  # Its one step decodes every text again.
            has_one_step = config.profile
        self._is_wanted = has_one_step and (config.profile or not is_probe)

    def count_in_timing_worker(self, worker: Client, step_s: float) -> None:
        """Counts in a worker that has given all its figures, which saves building the model again."""
        factory = self._factory
        config = factory.config
        if factory.options.is_whole_job and step_s > config.timing.budget_s and not config.profile:
            self._is_wanted = False  # One more such step may take minutes.
        shows_operators = config.optimize.is_eager and not config.precision.quantize
        if self._is_wanted and shows_operators and factory.ranks == 1 and not factory.reads_data:
            with self._noting_failure():
                self._count(worker)

    def add_to(self, result: Result) -> None:
        """Adds the columns to a measured result. It counts now if the timing worker could not."""
        if self._is_wanted and not (self._columns or self._failure):
            with self._noting_failure():
                self._count_in_own_worker(result.values["threads"])
        if self._columns:
            flops = self._columns["flops"]
            result.values.update(self._columns)
            result.values["flops"] = flops * self._factory.ranks
            result.values["flops_per_s"] = flops / self._items * result.values["throughput"]
        if self._failure and self._factory.config.profile:
            result.warnings.append(self._failure)

    def _count_in_own_worker(self, threads: int) -> None:
        """Counts on one rank, in eager mode and in float. Compiled code and int8 hide their operators."""
        factory = self._factory
        in_float = factory.config.precision.model_copy(update={"quantize": None, "float_layers": None})
        config = on_one_rank(factory.config, factory.benchmark, threads)
        config = config.model_copy(update={"optimize": EagerSpec(), "precision": in_float})
        with WorkerFactory(config, factory.benchmark, factory.context) as eager, eager.worker("FLOPs") as worker:
            worker.call(Requests.prepare, eager.build)
            self._count(worker)

    def _count(self, worker: Client) -> None:
        self._items = worker.call(Requests.described)["work_sizes"]["items"]
        self._columns = worker.call(Requests.flops)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerFailed as failure:
            self._failure = f"The count of FLOPs failed: {failure}"
            self._factory.context.note(f"{self._factory.benchmark}: {self._failure}")
