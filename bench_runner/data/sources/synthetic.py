"""`data=synthetic`: noise that costs nothing to read, so that only the loader's own work shows."""

from torch import Tensor

from bench_runner.data.items import Items, Wanted
from bench_runner.data.sources.spec import SyntheticData
from bench_runner.status import DataError


class Noise(Items):
    def __init__(self, config: SyntheticData, wanted: Wanted) -> None:
        if any(tensor.shape[:1] != (wanted.batch_size,) for tensor in wanted.example):
            raise DataError("A loader needs inputs whose first axis is the batch. Check model.input.")
        self._count = config.items
        self._example = wanted.example

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> tuple[Tensor, ...]:
        return tuple(tensor[index % len(tensor)] for tensor in self._example)


build = Noise
