"""The data sets of a bundle, which it names and never holds, and the colleague's copies of them."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bench_runner.config.listing import BY_TIMES, Listings, content_stamp
from bench_runner.config.planning.pins import digest_contents
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.run.bundles.contents import is_on_every_machine
from bench_runner.run.bundles.manifest import DataSet

_BY_CONTENTS = ("verify.input", "data.recording")
_NAMES_A_PATH = re.compile(r"root|path|dir|folder|file", re.IGNORECASE)


def data_paths(plain: Tree) -> dict[str, Path]:
    """Returns the paths of the data that a config reads, by key. A script's recorded loader holds its data set."""
    paths = {}
    for key in ("data.path", "data.recording"):
        if tree.get(plain, key):
            paths[key] = Path(tree.get(plain, key))
    real_input = plain["verify"]["input"]
    if real_input and Path(real_input).is_dir():
        paths["verify.input"] = Path(real_input)
    for key, value in tree.texts(plain["data"].get("kwargs") or {}, "data.kwargs"):
        path = Path(plain["workdir"] or ".", os.path.expanduser(value))  # noqa: PTH111
        is_path = "/" in value or "." in value or _NAMES_A_PATH.search(key.rpartition(".")[2])
        if value and is_path and os.path.exists(path) and not is_on_every_machine(path):  # noqa: PTH110
            paths[key] = path
    return paths


class DataSets:
    """The data sets that a bundle's configs name. Each is read once."""

    def __init__(self) -> None:
        self.listed: list[DataSet] = []
        self._listings = Listings()
        self._stamp = cache(content_stamp)

    def number_of(self, plain: Tree, key: str, path: Path) -> int:
        """Returns the place in `listed` of the data that a key names."""
        data_set = DataSet(key=key, name=path.name, digest="")
        if key == "data.path":  # as it was measured, so the sender need not have it any more
            data_set.digest = plain["pins"][key]
            data_set.stamp = plain.get("data_stamp")
        elif key in _BY_CONTENTS:
            data_set.digest = digest_contents(path, plain)
        else:
            data_set.digest = self._listings.digest(path)
            data_set.stamp = self._stamp(path)
        if data_set not in self.listed:
            self.listed.append(data_set)
        return self.listed.index(data_set)


def take_copies(needed: Sequence[DataSet], overrides: Sequence[str], output_dir: Path) -> tuple[list[Path], list[str]]:
    """Returns the colleague's copy of each data set, and the overrides that are left once those are taken out.

    Copies are told apart by their digests. Raises UsageError unless each data set has one.
    """
    offered: dict[str, list[Path]] = {data_set.key: [] for data_set in needed}
    rest = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key in offered:
            offered[key] += _paths_in(key, value)
        else:
            rest.append(override)

    copies = []
    problems = []
    for data_set in needed:
        differences = {path: _difference(data_set, path, output_dir) for path in offered[data_set.key]}
        matching = [path for path, difference in differences.items() if not difference]
        copies += matching[:1]
        if not matching:
            said = "".join(f" {path} {difference}." for path, difference in differences.items())
            problems.append(f"  {data_set.name} ({data_set.digest}).{said} Give your copy as {data_set.key}=PATH.")
    if problems:
        raise UsageError("\n".join(["A bundle holds no data set, and this one needs:", *problems]))
    return copies, rest


def _paths_in(key: str, value: str) -> list[Path]:
    """Returns the one path, or the several with commas between them, that an override gives."""
    value = value.strip("'\"")
    texts = [value] if Path(value).expanduser().exists() else value.split(",")
    paths = [Path(text.strip("'\"")).expanduser().absolute() for text in texts]
    for path in paths:
        if not path.exists():
            raise UsageError(f"{key}: {path} does not exist.")
    return paths


def _difference(data_set: DataSet, path: Path, output_dir: Path) -> str | None:
    """Returns how a path differs from a data set, or None if it is a copy."""
    if data_set.key in _BY_CONTENTS:
        digest = digest_contents(path, {"output_dir": str(output_dir)})
    else:
        digest = Listings().digest(path)
    if digest != data_set.digest:
        return f"is another, with the digest {digest}"
    has_hashed_contents = data_set.stamp and not data_set.stamp.startswith(BY_TIMES)
    if has_hashed_contents and content_stamp(path) != data_set.stamp:
        return "has the same names and sizes, but other contents"
    return None
