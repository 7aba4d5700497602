"""Finds the training or validation part of a data set."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from bench_runner.core.errors import nearest
from bench_runner.data.items import Wanted
from bench_runner.status import DataError

WHOLE = "."  # as data.split: the top folders are not splits

# Each in the order of preference.
_FOR_TRAINING = ("train", "training", "trainval")
_FOR_VALIDATING = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")
_USUAL = {"train", "training", "train_extra", "val", "valid", "validation", "test", "testing"}
_FILLERS = re.compile(r"(set|data|images?|imgs?|split)$")
_MOST_LISTED = 8

Folders = Mapping[str, Collection[str]]  # each top folder, with the folders in it


def is_usual_split(name: str) -> bool:
    return name.lower() in _USUAL


def _words(name: str) -> list[str]:
    """The words of a folder's name. Those of `train2017`, `TrainSet` and `train_images` are just `train`."""
    words = (_FILLERS.sub("", word.lower()) for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    return list(filter(None, words))


def _named_for(folders: Iterable[str], is_training: bool) -> list[str]:
    """The folders whose names say that they are for training, or for validation. `train_val` is for training."""
    named = []
    for name in folders:
        words = set(_words(name))
        says_training = not words.isdisjoint(_FOR_TRAINING)
        says_validation = not says_training and not words.isdisjoint(_FOR_VALIDATING)
        if (is_training and says_training) or (not is_training and says_validation):
            named.append(name)
    return named


def best_named(folders: Iterable[str], is_training: bool) -> list[str]:
    """The folder with the best name for training or validation. Several, if their names give no reason to choose."""
    preferred = _FOR_TRAINING if is_training else _FOR_VALIDATING
    ranks = {}
    for name in _named_for(folders, is_training):
        best_word = min(preferred.index(word) for word in _words(name) if word in preferred)
        has_more_in_name = name.lower() not in preferred
        ranks[name] = (best_word, has_more_in_name)
    return sorted(name for name, rank in ranks.items() if rank == min(ranks.values()))


def _are_splits(folders: Folders, where: str, warn: Callable[[str], None]) -> bool:
    """Whether the top folders are splits, and not classes or tracks. Raises or warns if that is unclear.

    A class or a track can be called `train` or `test_tube` too, but those seldom hold further folders.
    """
    if all(map(is_usual_split, folders)):
        return True
    if len(folders) == 1:
        return False
    training = _named_for(folders, is_training=True)
    validation = _named_for(folders, is_training=False)
    half_are_named = 2 * len(training + validation) >= len(folders)

    def is_convincing(name: str) -> bool:
        """A name of several words, such as `seg_train`, counts only among its like, and if it holds folders."""
        return len(_words(name)) == 1 or (half_are_named and bool(folders[name]))

    training = list(filter(is_convincing, training))
    validation = list(filter(is_convincing, validation))
    named = training + validation
    has_both = bool(training and validation)
    if has_both and any(folders[name] for name in training):
        return True
    if len(named) == len(folders) and (has_both or all(folders.values())):
        return True

    # Splits hold the same classes.
    counts = Counter(subfolder for subfolders in folders.values() for subfolder in subfolders)
    shared = {subfolder for subfolder, count in counts.items() if count > 1}
    alike = {name for name, subfolders in folders.items() if len(shared.intersection(subfolders)) > 1}
    listed = ", ".join(sorted(folders)[:_MOST_LISTED])
    if len(folders) > _MOST_LISTED:
        listed += ", ..."
    advice = f"Add data.split=NAME to use one of them, or data.split={WHOLE} if they are classes or tracks."
    if has_both or alike.intersection(named):
        raise DataError(f"Cannot tell whether the folders of {where} are splits: {listed}. {advice}")
    if alike or any(len(folders[name]) > 1 for name in named):
        warn(f"The folders of {where} may be splits, but are all read together: {listed}. {advice}")
    return False


def choose_split(folders: Folders, split: str | None, wanted: Wanted, where: str) -> str | None:
    """The top folder to read, or None if those are not splits. `split` is `data.split`, and `where` is for messages."""
    if split == WHOLE:
        return None
    if split:
        if split not in folders:
            hint = nearest(split, sorted(folders), most_listed=_MOST_LISTED)
            raise DataError(f"{where} has no split {split}. {hint}")
        return split
    if not folders or not _are_splits(folders, where, wanted.warn):
        return None
    purpose = "training" if wanted.is_training else "validation"
    best = best_named(folders, wanted.is_training)
    if not best:
        raise DataError(f"{where} has no split for {purpose}. To use another, add data.split={min(folders)}.")
    if len(best) > 1:
        raise DataError(f"{where} has several splits for {purpose}: {', '.join(best)}. Choose one with data.split.")
    named = {*_named_for(folders, is_training=True), *_named_for(folders, is_training=False)}
    others = sorted(set(folders) - named)
    if others:
        listed = ", ".join(others[:_MOST_LISTED])
        wanted.warn(f"{where} is read as splits, of which {best[0]} is used. {listed} is left out.")
    return best[0]


def folders_of(names: Iterable[str]) -> Folders:
    """The two top levels of folders in these relative paths of files."""
    folders: dict[str, set[str]] = {}
    for name in names:
        parents = name.split("/", 2)[:-1]
        if parents:
            folders.setdefault(parents[0], set()).update(parents[1:])
    return folders


def within_split(names: Collection[str], split: str | None, wanted: Wanted, where: str) -> tuple[str, list[str]]:
    """The prefix of the split that `choose_split` chooses, and the relative paths below it."""
    chosen = choose_split(folders_of(names), split, wanted, where)
    prefix = f"{chosen}/" if chosen else ""
    return prefix, [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
