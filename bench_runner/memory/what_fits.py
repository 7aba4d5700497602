"""After a benchmark has run out of memory, predicts the largest size that would not."""

import hashlib
from contextlib import suppress
from dataclasses import replace

from bench_runner.backends.spec import EagerSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.config.signature import signature
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.devices.host_memory import room_bytes
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.prediction import Predictor, Probed
from bench_runner.protocol import Peak, Requests
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.store import fast_json

_MOST_S = 120
_FOR_TENSORS = 0.7  # of the host's room. malloc keeps up to a third more than the tensors need.


def what_would_fit(subject: WorkerFactory) -> tuple[Figures, str]:
    """Columns, and a sentence for the row's error. Both are empty if nothing can be said."""
    config, options = subject.config, subject.options
    if not options.runs_model or options.is_one_pass or config.save_allocations or config.optimize.has_own_allocator:
        return {}, ""
    left_s = subject.site.deadline.left_s
    with suppress(WorkerFailed):
        return _Shortage(subject, Deadline(_MOST_S if left_s is None else min(left_s, _MOST_S))).explain()
    return {}, ""


class _Shortage:
    def __init__(self, subject: WorkerFactory, deadline: Deadline) -> None:
        config = subject.config
        self._site, self._benchmark = replace(subject.site, deadline=deadline), subject.benchmark
        self._is_stand_in = not config.optimize.is_eager  # Each probe would have to be compiled.
        eager = EagerSpec(channels_last=config.optimize.channels_last)
        self._config = config.model_copy(update={"optimize": eager}) if self._is_stand_in else config

    def explain(self) -> tuple[Figures, str]:
        config, site = self._config, self._site
        with WorkerFactory(config, self._benchmark, site) as own, own.worker("its sizes") as worker:
            extent = worker.call(Requests.extent, own.build)
            card_bytes = worker.call(Requests.describe, site.device).get("device_memory_bytes")
        limit = min(filter(None, (config.memory_limit, card_bytes or int(_FOR_TENSORS * room_bytes()))))
        predictor = Predictor(config, self._benchmark, extent, site.kind, self._probe)
        failed = config.batch_size_of(self._benchmark)
        if failed <= predictor.unit and not predictor.has_ladder:
            return {}, ""

        def fits(prediction: Prediction) -> bool:
            return predictor.overhead(site.kind).fits(prediction, limit) == "yes"

        within = f"in {units.size(limit)}" + " in eager mode" * self._is_stand_in
        batch = predictor.largest_batch(fits)
        if batch and batch >= failed:
            return {}, f" Smaller probes predict that it fits {within}, so something else takes the memory."
        if batch:
            return {"predicted_largest_batch": batch}, f" batch_size={batch} is predicted to fit {within}."
        if sides := predictor.largest_chunk(fits):
            chunk = str(Chunk(sides=sides).spelling)
            key = "chunk_size" if getattr(config.suite[self._benchmark], "split", True) else "suite.track.length"
            sizes = f"batch_size={predictor.unit} {key}={chunk}"
            return {"predicted_largest_chunk": chunk}, f" {sizes} is predicted to fit {within}."
        return {}, f" No batch is predicted to fit {within}." * bool(predictor.probed)

    def _probe(self, config: Config) -> Probed:
        """The other sizes of a sweep need the same probes, so the job keeps them."""
        site, plain = self._site, config.plain()
        place = repr((signature(plain), site.device, config.memory_limit, site.mirror and site.mirror.top))
        file = site.pool.scratch_dir / f"probe-{hashlib.sha256(place.encode()).hexdigest()}.json"
        if not file.exists():
            with WorkerFactory(config, self._benchmark, site) as probe, probe.worker("a smaller size") as worker:
                file.write_text(fast_json.dumps(worker.call(Requests.memory, probe.build)))
        peak: Peak = fast_json.loads(file.read_bytes())
        return peak["allocations"], peak["columns"]
