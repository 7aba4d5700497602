"""The `collate` benchmark."""

from itertools import islice

from torch.utils.data import IterableDataset

from bench_runner.benchmarks.benchmark import Setup
from bench_runner.benchmarks.loader import LoaderBenchmark
from bench_runner.core.columns import Figures
from bench_runner.data.batches import IndexedBatches
from bench_runner.data.items import Items
from bench_runner.status import Unsupported


class CollateBenchmark(LoaderBenchmark):
    """Timed: turning one batch of loaded items into a model's input, with no workers.

    - collate: the function itself
    - transfer: the copy to the device, and normalising there if the pixels are still 8 bits
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        loader = self.feed.loader
        if isinstance(loader.source, Items) and loader.schedule:
            batches = IndexedBatches(loader.source, loader.collate, self.config.seed)
            self._loaded, _ = batches.load(next(iter(loader.schedule)))
        elif isinstance(loader.source, IterableDataset):
            self._loaded = list(islice(loader.source, self.batch_size))
        else:
            raise Unsupported("The data is an iterable of whole batches, so there is nothing to collate.")
        self.facts["workers"] = None
        self.work_sizes["round"] = 1

    def step(self) -> None:
        start = self.device.clock()
        content = self.feed.loader.collate(self._loaded)
        middle = self.device.clock()
        self.feed.as_floats(self.feed.to_device(content)[0])
        self.device.synchronize()
        self._seconds = {"collate": middle - start, "transfer": self.device.clock() - middle}

    def after_step(self) -> dict[str, float]:
        self._items += len(self._loaded)
        return self._seconds

    def settle(self) -> None:
        pass

    def figures(self) -> Figures:
        return {}
