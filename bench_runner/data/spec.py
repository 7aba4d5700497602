"""The keys of the `data` section that data sets share. Those of each data set lie beside it."""

from typing import Annotated, ClassVar, get_args

from pydantic import AfterValidator, Field

from bench_runner.config.roles import Role
from bench_runner.config.section import Integer, Positive, Text, at_most
from bench_runner.config.spec import Spec
from bench_runner.core.limits import MAX_LOADER_WORKERS, MAX_PREFETCH_FACTOR
from bench_runner.models.spec import TaskName, check_target


def _collate(name: str) -> str:
    if name not in ("default", "uint8") and ":" not in name:
        raise ValueError("give default, uint8 or file.py:name")
    if ":" in name:
        return check_target(name)
    return name


class DataSpec(Spec):
    """The loader's settings, which every data set has."""

    workers: Annotated[Integer, Field(ge=0), at_most(MAX_LOADER_WORKERS)] = 2
    """The loader's processes, for each rank. 0 loads in the training process."""
    prefetch_factor: Annotated[Integer, Field(ge=1), at_most(MAX_PREFETCH_FACTOR)] = 2
    """The batches that each worker keeps ready."""
    pin_memory: bool = True
    """Puts batches into page-locked memory. It does nothing on a CPU."""
    persistent_workers: bool = False
    """Keeps the workers from one epoch to the next."""
    collate: Annotated[Annotated[Text, AfterValidator(_collate)], Role.TARGET] = "default"
    """`default` normalises images in the workers, and `uint8` on the device. `file.py:name` is your own function."""
    prefetcher: bool = False
    """Fetches batches in a thread, which copies them to the GPU on a stream of its own."""
    shuffle: bool = True
    """Visits the items in another order in each epoch."""
    drop_last: bool | None = None
    """Drops an epoch's incomplete last batch. Default: only in separation."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """What images are normalised by, on a scale from 0 to 1. Default: ImageNet's."""
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    """Likewise."""
    source: str

    tasks: ClassVar[tuple[TaskName, ...]] = get_args(TaskName)
    is_real: ClassVar[bool] = True
    is_folder: ClassVar[bool | None] = None  # what its `path` must be. None: a folder or a file.


class FileData(DataSpec):
    """The keys of a data set that lies in a folder or a file."""

    path: Annotated[Text, Role.PINNED]
    """The folder or file."""
    split: Annotated[Text | None, Role.TEXT] = None
    """The subfolder to use, or `.` if the top folders are not splits. Default: [by their names](data.md#splits)."""
