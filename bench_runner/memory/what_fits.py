"""After a benchmark has run out of memory, predicts the largest size, and the training step, that would not."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace

from bench_runner.backends.spec import EagerSpec
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.config.signature import signature
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.devices.host_memory import room_bytes
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Fits
from bench_runner.memory.plans import Judge, MemoryPlanner, plan_overrides
from bench_runner.memory.prediction import Predictor, Probed, memory_probe
from bench_runner.protocol import Peak, Requests
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.store.record import Result

Measure = Callable[[Config, str, RunContext], Result]

_MOST_S = 120
_SHARE_FOR_TENSORS = 0.7  # of the host's room. malloc keeps up to a third more than the tensors need.


def what_would_fit(factory: WorkerFactory, measure: Measure) -> tuple[Figures, str]:
    """Returns columns, and a sentence to append to the row's error. Both are empty if nothing can be said."""
    config = factory.config
    options = factory.options
    if not options.runs_model or options.is_one_pass or config.save_allocations or config.optimize.has_own_allocator:
        return {}, ""
    if options.replays_calls:  # Its calls have no one size to predict from.
        return {}, " A replay needs the memory of its largest call. Lower suite.replay.batch_sizes."
    left_s = factory.context.deadline.left_s
    allowed_s: float = _MOST_S
    if left_s is not None:
        allowed_s = min(left_s, _MOST_S)
    try:
        return _Shortage(factory, Deadline(allowed_s), measure).explain()
    except WorkerFailed:
        return {}, ""


class _Shortage:
    """A benchmark that ran out of memory. Its probes are part of its own run, and get no rows."""

    def __init__(self, factory: WorkerFactory, deadline: Deadline, measure: Measure) -> None:
        self._measure = measure
        self._context = replace(factory.context, deadline=deadline)
        self._benchmark = factory.benchmark
        self._config = factory.config
        self._eager_stands_in = not self._config.optimize.is_eager  # Each probe would have to be compiled.
        if self._eager_stands_in:
            eager = EagerSpec(channels_last=self._config.optimize.channels_last)
            self._config = self._config.model_copy(update={"optimize": eager})

    def explain(self) -> tuple[Figures, str]:
        config = self._config
        context = self._context
        with WorkerFactory(config, self._benchmark, context) as factory, factory.worker("its sizes") as worker:
            extent = worker.call(Requests.extent, factory.build)
            card_bytes = worker.call(Requests.describe, context.device).get("device_memory_bytes")
        device_bytes = card_bytes or int(_SHARE_FOR_TENSORS * room_bytes())
        limit_bytes = min(filter(None, (config.memory_limit, device_bytes)))
        predictor = Predictor(config, self._benchmark, extent, context.kind, run_probe=self._probe)
        failed_batch = config.batch_size_of(self._benchmark)
        if failed_batch <= predictor.smallest_batch and not predictor.has_ladder:
            return {}, ""

        def judge(predictor: Predictor, prediction: Prediction) -> Fits:
            return predictor.overhead(context.kind).fits(prediction, limit_bytes)

        def fits(prediction: Prediction) -> bool:
            return judge(predictor, prediction) == "yes"

        within = f"in {units.size(limit_bytes)}"
        if self._eager_stands_in:
            within += " in eager mode"
        batch = predictor.largest_batch(fits)
        if batch and batch >= failed_batch:
            return {}, f" Smaller probes predict that it fits {within}, so something else takes the memory."
        columns, advice = self._smaller_size(predictor, fits, batch, within)
        return columns, advice + self._memory_plan(predictor, judge, within)

    def _smaller_size(
        self, predictor: Predictor, fits: Callable[[Prediction], bool], batch: int | None, within: str
    ) -> tuple[Figures, str]:
        """Names the largest batch that fits, or if there is none the largest chunk."""
        if batch:
            return {"predicted_largest_batch": batch}, f" batch_size={batch} is predicted to fit {within}."
        sides = predictor.largest_chunk(fits)
        if sides:
            chunk = str(Chunk(sides=sides).spelling)
            key = "chunk_size" if getattr(self._config.suite[self._benchmark], "split", True) else "suite.track.length"
            sizes = f"batch_size={predictor.smallest_batch} {key}={chunk}"
            return {"predicted_largest_chunk": chunk}, f" {sizes} is predicted to fit {within}."
        if predictor.probed:
            return {}, f" No batch is predicted to fit {within}."
        return {}, ""

    def _memory_plan(self, predictor: Predictor, judge: Judge, within: str) -> str:
        """Names the cheapest step settings with which a training batch would fit as it is."""
        config = self._config
        benchmark = self._benchmark
        if not (isinstance(config.suite[benchmark], TrainSpec) and predictor.probed):
            return ""
        batch_size = config.batch_size_of(benchmark)
        planner = MemoryPlanner(config, benchmark, batch_size, predictor.like, judge, check=self._check)
        for plan, _, fits in planner.least_of_each_kind():
            if fits == "yes":
                overrides = " ".join(plan_overrides(plan, benchmark))
                return f" With {overrides}, the whole batch is predicted to fit {within}."
        return ""

    def _check(self, config: Config) -> str | None:
        return self._measure(memory_probe(config, verifies=True).config, self._benchmark, self._context).error

    def _probe(self, config: Config) -> Probed:
        """Measures a smaller size. The other sizes of a sweep need the same probes, so the job keeps them in files."""
        context = self._context
        code = context.unpacked and context.unpacked.top
        identity = repr((signature(config.plain()), context.device, config.memory_limit, code))
        file = context.pool.scratch_dir / f"probe-{hashlib.sha256(identity.encode()).hexdigest()}.json"
        if not file.exists():
            with WorkerFactory(config, self._benchmark, context) as factory, factory.worker("a smaller size") as worker:
                file.write_text(json.dumps(worker.call(Requests.memory, factory.build)))
        peak: Peak = json.loads(file.read_bytes())
        return peak["allocations"], peak["columns"]
