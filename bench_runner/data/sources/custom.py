"""The user's own Dataset, or any iterable."""

import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from bench_runner.data.items import Items, Wanted
from bench_runner.data.spec import CustomData
from bench_runner.devices import ranks
from bench_runner.models.user_code import import_target
from bench_runner.status import DataError


class _Timed:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.spent_s = function, 0.0

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        start = time.perf_counter()
        try:
            return self.function(*arguments, **named)
        finally:
            self.spent_s += time.perf_counter() - start

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("function"), name)


class Indexed(Items):
    """Its `transform` or `transforms` attribute, as torchvision's data sets have, is timed apart from the reading."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._timed = dataset, []
        for name in ("transform", "transforms"):
            if callable(function := getattr(dataset, "__dict__", {}).get(name)):
                setattr(dataset, name, timed := _Timed(function))
                self._timed.append(timed)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> Any:
        return self._dataset[index]

    def transforming_s(self) -> float | None:
        return sum(timed.spent_s for timed in self._timed) if self._timed else None


def build(config: CustomData, wanted: Wanted) -> Items | Iterable[Any]:
    made: Any = import_target(config.target)
    if callable(made):
        offered = {"batch_size": wanted.batch_size, "training": wanted.is_training}
        offered |= {"rank": ranks.own(), "world_size": ranks.count()}
        taken = {name: value for name, value in offered.items() if name in inspect.signature(made).parameters}
        made = made(**taken | ({"path": config.path} if config.path else {}) | config.kwargs)
    is_indexed = isinstance(made, Dataset) or (hasattr(made, "__getitem__") and hasattr(made, "__len__"))
    if is_indexed and not isinstance(made, IterableDataset | DataLoader):
        return Indexed(made)
    if not isinstance(made, Iterable):
        raise DataError(f"{config.target} must return a Dataset or an iterable, and returned {type(made).__name__}.")
    return made
