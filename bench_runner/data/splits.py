"""Finds the training or validation part of a data set."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from bench_runner.core.errors import nearest
from bench_runner.status import DataError

WHOLE = "."  # as data.split: the top folders are not splits

# Each in the order of preference.
_FOR_TRAINING = ("train", "training", "trainval")
_FOR_VALIDATING = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")
_USUAL = {"train", "training", "train_extra", "val", "valid", "validation", "test", "testing"}
_FILLERS = re.compile(r"(set|data|images?|imgs?|split)$")

Folders = Mapping[str, Collection[str]]  # each top folder, with the folders in it


def is_usual_split(name: str) -> bool:
    return name.lower() in _USUAL


def _words(name: str) -> list[str]:
    """Those of `train2017`, `TrainSet` and `train_images` are just `train`."""
    words = (_FILLERS.sub("", word.lower()) for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    return list(filter(None, words))


def _named(folders: Iterable[str], is_training: bool) -> list[str]:
    """Those that are named for this purpose."""
    wanted, other = (_FOR_TRAINING, ()) if is_training else (_FOR_VALIDATING, _FOR_TRAINING)
    return [name for name in folders if (words := set(_words(name))) & set(wanted) and not words & set(other)]


def best_named(folders: Iterable[str], is_training: bool) -> list[str]:
    """Several if their names give no reason to prefer one."""
    order = _FOR_TRAINING if is_training else _FOR_VALIDATING
    ranks = {
        name: (min(order.index(word) for word in _words(name) if word in order), name.lower() not in order)
        for name in _named(folders, is_training)
    }
    return sorted(name for name, rank in ranks.items() if rank == min(ranks.values()))


def _are_splits(folders: Folders, where: str, warn: Callable[[str], None]) -> bool:
    """A class or a track can be called `train` or `test_tube` too, but those seldom hold further folders."""
    if all(map(is_usual_split, folders)):
        return True
    if len(folders) == 1:
        return False
    training, validating = (_named(folders, is_training) for is_training in (True, False))
    if 2 * len(training + validating) >= len(folders):  # Then `seg_train` counts too.
        training, validating = ([n for n in own if folders[n] or len(_words(n)) == 1] for own in (training, validating))
    else:
        training, validating = ([n for n in own if len(_words(n)) == 1] for own in (training, validating))
    named = training + validating
    if training and validating and any(folders[name] for name in training):
        return True
    if len(named) == len(folders) and ((training and validating) or all(folders.values())):
        return True
    counts = Counter(inner for own in folders.values() for inner in own)
    alike = [name for name, own in folders.items() if sum(counts[inner] > 1 for inner in own) > 1]
    listed = ", ".join(sorted(folders)[:8]) + ", ..." * (len(folders) > 8)
    choice = f"Add data.split=NAME to use one of them, or data.split={WHOLE} if they are classes or tracks."
    if (training and validating) or set(named) & set(alike):
        raise DataError(f"Cannot tell whether the folders of {where} are splits: {listed}. {choice}")
    if alike or any(len(folders[name]) > 1 for name in named):
        warn(f"The folders of {where} may be splits, but are all read together: {listed}. {choice}")
    return False


def choose_split(
    folders: Folders, wanted: str | None, is_training: bool, where: str, warn: Callable[[str], None]
) -> str | None:
    """None if the folders are not splits."""
    if wanted == WHOLE:
        return None
    if wanted and wanted not in folders:
        raise DataError(f"{where} has no split {wanted}. {nearest(wanted, sorted(folders), most_listed=8)}")
    if wanted or not folders or not _are_splits(folders, where, warn):
        return wanted
    purpose, best = "training" if is_training else "validation", best_named(folders, is_training)
    if not best:
        raise DataError(f"{where} has no split for {purpose}. To use another, add data.split={min(folders)}.")
    if len(best) > 1:
        raise DataError(f"{where} has several splits for {purpose}: {', '.join(best)}. Choose one with data.split.")
    if others := sorted(set(folders) - {*_named(folders, True), *_named(folders, False)}):
        warn(f"{where} is read as splits, of which {best[0]} is used. {', '.join(others[:8])} is left out.")
    return best[0]


def folders_of(names: Iterable[str]) -> Folders:
    folders: dict[str, set[str]] = {}
    for name in names:
        if parts := name.split("/", 2)[:-1]:
            folders.setdefault(parts[0], set()).update(parts[1:])
    return folders


def within_split(
    names: Collection[str], wanted: str | None, is_training: bool, where: str, warn: Callable[[str], None]
) -> tuple[str, list[str]]:
    """The split's prefix, and the relative paths below it."""
    split = choose_split(folders_of(names), wanted, is_training, where, warn)
    prefix = f"{split}/" if split else ""
    return prefix, [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
