"""`data=custom`: the user's own Dataset, or any iterable."""

import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from bench_runner.data.items import Items, Wanted
from bench_runner.data.sources.spec import CustomData
from bench_runner.devices import ranks
from bench_runner.models.imports.user_code import import_target
from bench_runner.status import DataError


class _TimedTransform:
    """Stands in for a data set's transform, and adds up the time that its calls take."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.spent_s = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return self.function(*args, **kwargs)
        finally:
            self.spent_s += time.perf_counter() - start

    def __getattr__(self, name: str) -> Any:
        # Through `__dict__`, since unpickling asks for attributes before `function` is set.
        return getattr(self.__dict__.get("function"), name)


class IndexedDataset(Items):
    """A Dataset with indices. Its `transform` or `transforms`, as in torchvision, is timed apart from the reading."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._transforms = []
        for name in ("transform", "transforms"):
            function = getattr(dataset, "__dict__", {}).get(name)
            if callable(function):
                transform = _TimedTransform(function)
                setattr(dataset, name, transform)
                self._transforms.append(transform)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> Any:
        return self._dataset[index]

    def transforming_s(self) -> float | None:
        if not self._transforms:
            return None
        return sum(transform.spent_s for transform in self._transforms)


def build(config: CustomData, wanted: Wanted) -> Items | Iterable[Any]:
    dataset: Any = import_target(config.target)
    if callable(dataset):
        dataset = dataset(**_arguments_for(dataset, config, wanted))
    is_indexed = isinstance(dataset, Dataset) or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))
    if is_indexed and not isinstance(dataset, IterableDataset | DataLoader):
        return IndexedDataset(dataset)
    if not isinstance(dataset, Iterable):
        raise DataError(f"{config.target} must return a Dataset or an iterable, and returned {type(dataset).__name__}.")
    return dataset


def _arguments_for(factory: Callable[..., Any], config: CustomData, wanted: Wanted) -> dict[str, Any]:
    """`data.kwargs`, `data.path`, and those facts of the run that the factory has a parameter for."""
    offered = {
        "batch_size": wanted.batch_size,
        "training": wanted.is_training,
        "rank": ranks.rank(),
        "world_size": ranks.count(),
    }
    parameters = inspect.signature(factory).parameters
    arguments: dict[str, Any] = {name: value for name, value in offered.items() if name in parameters}
    if config.path:
        arguments["path"] = config.path
    return arguments | config.kwargs
