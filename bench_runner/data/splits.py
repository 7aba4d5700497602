"""Finds the training or validation part of a data set."""

from collections.abc import Collection, Iterable

from bench_runner.data.items import DataError
from bench_runner.errors import nearest

FOR_TRAINING = ("train", "training")
_FOR_VALIDATING = ("val", "valid", "validation", "test", "testing")
SPLITS = {*FOR_TRAINING, *_FOR_VALIDATING, "train_extra"}


def choose_split(folders: Collection[str], wanted: str | None, is_training: bool, where: str) -> str | None:
    """None if the folders are not splits. `train` may also be a class, among others."""
    if wanted and wanted not in folders:
        raise DataError(f"{where} has no split {wanted}. {nearest(wanted, sorted(folders), most_listed=8)}")
    by_name = {name.lower(): name for name in folders}
    if wanted or not by_name or not set(by_name) <= SPLITS:
        return wanted
    for name in FOR_TRAINING if is_training else _FOR_VALIDATING:
        if name in by_name:
            return by_name[name]
    purpose = "training" if is_training else "validation"
    raise DataError(f"{where} has no split for {purpose}. To use another, add data.split={min(folders)}.")


def within_split(names: Iterable[str], wanted: str | None, is_training: bool, where: str) -> tuple[str, list[str]]:
    """The split's prefix, and the relative paths below it."""
    names = list(names)
    split = choose_split({name.partition("/")[0] for name in names if "/" in name}, wanted, is_training, where)
    prefix = f"{split}/" if split else ""
    return prefix, [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
