"""The steps of the check of a variant of `data`. Each run of a loader gets a fresh worker."""

import math
from dataclasses import dataclass, replace

from bench_runner.benchmarks.spec import LoaderSpec
from bench_runner.config.baseline import data_variant_of, original_of
from bench_runner.config.config import Config
from bench_runner.config.variants import as_typed, first_values, is_data_key
from bench_runner.core.row import Row
from bench_runner.protocol import RecordedEpoch, Requests, SampleOrder
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.verify.basis import DATA_SAMPLES
from bench_runner.verify.loss import LOSSLESS_ERROR
from bench_runner.verify.result import Verification
from bench_runner.verify.samples.comparing import Comparison, Kind, compare

Record = list[list[RecordedEpoch]]  # the epochs of each rank

_LEAST_S = 10.0  # that the first value's first epoch may take, and still be compared whole
_MOST_COPIES = 8  # of the first value's epoch, that are read of a variant with fewer workers than this
_WORKER_KEYS = {"data.workers", "data.persistent_workers"}


def verify_samples(factory: WorkerFactory) -> Verification:
    """Checks that the factory's `data` gives the samples of its first value, on each rank."""
    try:
        return _SampleCheck(factory).run()
    except WorkerFailed as failure:
        problem = f"The samples could not be verified: {failure} verify.enabled=false measures it unchecked."
        status = Status.ERROR if failure.status == Status.UNSUPPORTED else failure.status
        return Verification("skipped", {"cause": failure.cause}, problem, status=status)


@dataclass(frozen=True)
class _Loader:
    """One side of the check."""

    name: str
    factory: WorkerFactory
    config: Config
    most_batches: int | None = None  # of an epoch

    def record(self, most_s: float | None = None, seeds_items: bool = False) -> Record:
        order = SampleOrder(most_batches=self.most_batches, most_s=most_s, seeds_items=seeds_items)
        build = self.factory.build | {"config": self.config.plain(), "benchmark": "loader"}
        with self.factory.worker(f"the samples of {self.name}") as worker:
            return worker.call_each(Requests.record_samples, build, order)


class _SampleCheck:
    def __init__(self, factory: WorkerFactory) -> None:
        config = _as_loader(factory)
        original = original_of(factory.config)
        with_first_data = config.model_copy(update={"data": original.data, "pins": original.pins})
        firsts = {key: value for key, value in first_values(factory.config.plain()).items() if is_data_key(key)}
        self._variant = data_variant_of(factory.config, factory.benchmark)
        self._reference = _Loader(as_typed(firsts), factory, with_first_data)
        self._candidate = _Loader(as_typed(self._variant), factory, config)
        self._tolerance = config.verify.tolerance or LOSSLESS_ERROR
        self._most_s = max(_LEAST_S, config.timing.budget_s)

    def run(self) -> Verification:
        expected = self._record_reference()
        actual = self._candidate.record()
        compared = self._compare(actual, expected)
        if compared.kind or compared.error:  # Equal samples have shown already that both can be replayed.
            for loader, record in ((self._reference, expected), (self._candidate, actual)):
                with_itself = self._compare(loader.record(), record)
                if with_itself.kind:
                    return _cannot_be_replayed(loader, with_itself)

        figures: Row = {
            "verified_on": DATA_SAMPLES,
            "verified_items": sum(len(epoch["samples"]) for epochs in expected for epoch in epochs),
            "relative_error": compared.error if math.isfinite(compared.error) else None,
            "tolerance": self._tolerance,
        }
        if compared.kind:
            problem = f"Against {self._reference.name}: {compared.problem} {self._cause_of(compared, actual, expected)}"
            return Verification("failed", figures, problem.strip())
        in_part = [epoch for epochs in (*actual, *expected) for epoch in epochs if not epoch["is_whole"]]
        if in_part:
            return Verification("partial", figures, warnings=[_coverage_warning(in_part)])
        return Verification("passed", figures)

    def _record_reference(self) -> Record:
        """Returns the first value's samples, and settles how many batches each side records from now on."""
        record = self._reference.record(most_s=self._most_s)
        batches = [len(epoch["batch_sizes"]) for epochs in record for epoch in epochs]
        if all(epoch["is_whole"] for epochs in record for epoch in epochs):
            copies = 1 + max(_MOST_COPIES, self._candidate.config.data.workers)  # A stream may never end.
            self._limit(copies * max(1, *batches))
            return record
        self._limit(math.ceil(min(batches) / 2))
        return self._reference.record()

    def _limit(self, most_batches: int) -> None:
        self._reference = replace(self._reference, most_batches=most_batches)
        self._candidate = replace(self._candidate, most_batches=most_batches)

    def _compare(self, actual: Record, expected: Record) -> Comparison:
        by_rank = [compare(*of_rank, self._tolerance) for of_rank in zip(actual, expected, strict=True)]
        for rank, compared in enumerate(by_rank):
            if compared.kind and len(by_rank) > 1:
                return replace(compared, problem=f"Rank {rank}: {compared.problem}")
        return max(by_rank, key=lambda compared: compared.error)

    def _cause_of(self, compared: Comparison, actual: Record, expected: Record) -> str:
        """Returns a sentence on why the two differ, where further runs can tell. It may be empty."""
        has_indices = all(record[0][0]["length"] is not None for record in (actual, expected))
        has_other_workers = actual[0][0]["workers"] != expected[0][0]["workers"]
        if compared.kind is Kind.ORDER and has_other_workers and not has_indices:
            return "Each worker of an iterable data set delivers whole batches of its own shard."
        if compared.kind is not Kind.VALUES:
            return ""
        if has_indices and self._agree_with_seeded_items():
            return (
                "Only the data set's random numbers differ, as they do among workers: with each item seeded alike, "
                "all samples agree. For the same samples, draw from a generator that is seeded by the index."
            )
        if not has_indices and self._depends_on_seed(expected):
            return "The data set draws random numbers, and those change with the workers or the order of the draws."
        if self._variant.keys() <= _WORKER_KEYS:
            return "The data set depends on its workers, as when each copies its state or its own random numbers."
        if math.isfinite(compared.error):
            return "If it is meant to be lossy, raise verify.tolerance."
        return ""

    def _agree_with_seeded_items(self) -> bool:
        actual = self._candidate.record(seeds_items=True)
        return not self._compare(actual, self._reference.record(seeds_items=True)).kind

    def _depends_on_seed(self, expected: Record) -> bool:
        config = self._reference.config
        reseeded = replace(self._reference, config=config.model_copy(update={"seed": config.seed ^ 1}))
        return self._compare(reseeded.record(), expected).kind is Kind.VALUES


def _as_loader(factory: WorkerFactory) -> Config:
    """Returns the config of the benchmark's loader alone, with the batch size of one rank."""
    config = factory.config
    options = factory.options
    batch_size = config.batch_size_of(factory.benchmark)
    if options.shares_batch:
        batch_size //= factory.ranks
    loader = LoaderSpec(
        batch_size=batch_size, chunk_size=options.chunk_size, aspect=options.aspect, threads=options.threads
    )
    return config.model_copy(update={"suite": {"loader": loader}})


def _cannot_be_replayed(loader: _Loader, with_itself: Comparison) -> Verification:
    problem = (
        f"The data set cannot be replayed: with {loader.name}, two runs from one seed differ. {with_itself.problem} "
        "Draw its random numbers from the global generators of torch, numpy or random, or from a seeded one. "
        "verify.enabled=false measures it unchecked."
    )
    return Verification("unstable", problem=problem, status=Status.ERROR)


def _coverage_warning(in_part: list[RecordedEpoch]) -> str:
    count = min(len(epoch["samples"]) for epoch in in_part)
    if all(epoch["length"] is not None for epoch in in_part):
        covered = f"its length and {count:,} samples from its start and its end were compared"
    else:
        covered = f"its first {count:,} samples were compared, and neither its length nor its end"
    return f"An epoch is long, so only {covered}. A higher timing.budget_s compares more."
