"""The `loader` benchmark."""

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.feed import Feed, wanted_by
from bench_runner.core.columns import Figures
from bench_runner.data.contents import tensors_of


class LoaderBenchmark(Benchmark):
    """Timed: the wait for the next training batch, when nothing else is done with the batches.

    They stay in host memory, unless the prefetcher takes them to the device. The model only says what shape they have.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = self.load_model()
        call = self.make_workload(model).example
        example = call.tensors
        if call.target is not None and call.target is not example[-1]:
            example = (*example, call.target)
        self.feed = Feed(self, model, wanted_by(self, model, example, is_training=True))
        self.feed.start(self.feed.loader.endless())
        self._items = 0

    def step(self) -> None:
        self._batch = self.feed.next()

    def after_step(self) -> dict[str, float]:
        assert self._batch is not None
        if not self._items and self.config.model.task_name != "separation":  # whose items are stems, not inputs
            self.note_real_input(tensors_of(self._batch.content)[0])
        self._items += self._batch.items
        return self._batch.seconds

    def settle(self) -> None:
        self.feed.drain()

    def counters(self) -> dict[str, int]:
        return {"items": self._items}

    def figures(self) -> Figures:
        figures = self.feed.figures()
        self.feed.stop()
        return figures | {
            "epoch_start_s": self.feed.loader.time_to_first_batch(),
            "epoch_steps": self.feed.loader.batches,
        }

    def problem(self) -> str | None:
        return None
