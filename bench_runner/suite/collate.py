"""The `collate` benchmark."""

from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from bench_runner.data.batches import IndexedBatches
from bench_runner.data.items import Items
from bench_runner.experiment.config import Config
from bench_runner.measure.device import Device
from bench_runner.status import Unsupported
from bench_runner.suite.benchmark import Preparation
from bench_runner.suite.loader import Loading


class Collating(Loading):
    """Timed: turning one batch of loaded items into a model's input, with no workers.

    - collate: the function itself
    - transfer: the copy to the device, and normalising there if the pixels are still 8 bits
    """

    name = "collate"

    def __init__(self, config: Config, device: Device, verifying: Preparation | None = None) -> None:
        super().__init__(config, device, verifying)
        loader = self.feed.loader
        if isinstance(loader.source, Items) and loader.schedule:
            batches = IndexedBatches(loader.source, loader.collate, config.seed)
            self._loaded, _ = batches.load(next(iter(loader.schedule)))
        elif isinstance(loader.source, IterableDataset):
            self._loaded = list(islice(loader.source, self.batch_size))
        else:
            raise Unsupported("The data is an iterable of whole batches, so there is nothing to collate.")
        self.facts.update(round=1, workers=None)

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

    def figures(self) -> dict[str, Any]:
        return {}


build = Collating
