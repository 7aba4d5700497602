"""Finds the files that a config names, and pins them.

A config keeps each file's absolute path, so that it opens from any folder or node. The signature
takes the file's *pin* instead, from the config's `pins`. Code is pinned by its path within its git
checkout, so that it keeps one signature across edits and clones.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from bench_runner.errors import UsageError, nearest
from bench_runner.experiment import keys, tree
from bench_runner.experiment.tree import Tree


def split_target(target: str) -> tuple[Path | None, str, str]:
    """A target's file (None if it names a module), its file or module as written, and its name."""
    location, _, name = target.rpartition(":")
    is_file = location.endswith(".py") or os.sep in location
    return (Path(location) if is_file else None), location, name


def checkout_of(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)


def _in_this_checkout(pin: str, workdir: Path) -> str | None:
    """The same target in another clone, as when a colleague's experiment is replayed."""
    target = f"{(checkout_of(workdir) or workdir) / pin}"
    return target if Path(split_target(target)[1]).is_file() else None


class Pinner:
    def __init__(self, search_dirs: Sequence[Path] = ()) -> None:
        """A relative path is looked up in the config's `workdir`, then in `search_dirs`."""
        self._search_dirs = list(search_dirs)
        self._targets: dict[tuple[str, str], tuple[str, str]] = {}

    def pin(self, config: Tree) -> None:
        """Makes the paths in `config` absolute, and pins each file that has no pin yet."""
        config["workdir"] = workdir = str(Path(config["workdir"] or ".").expanduser().absolute())
        if not Path(workdir).is_dir():
            raise UsageError(f"workdir={workdir} is not a folder.")
        pins = config["pins"]
        for key in keys.TARGETS:
            target = tree.get(config, key)
            if target and split_target(target)[0]:
                if key in pins and not Path(split_target(target)[1]).is_file():
                    target = _in_this_checkout(pins[key], Path(workdir)) or target
                if (target, workdir) not in self._targets:
                    self._targets[target, workdir] = self._locate_target(key, target, Path(workdir))
                located, pin = self._targets[target, workdir]
                tree.put(config, key, located)
                pins.setdefault(key, pin)

    def _locate_target(self, key: str, target: str, workdir: Path) -> tuple[str, str]:
        _, location, name = split_target(target)
        file = self._find(key, location, workdir).resolve()
        checkout = checkout_of(file)
        return f"{file}:{name}", f"{file.relative_to(checkout) if checkout else file}:{name}"

    def _find(self, key: str, location: str, workdir: Path) -> Path:
        path = Path(location).expanduser()
        for folder in (workdir, *self._search_dirs):
            if (folder / path).is_file():
                return Path(os.path.normpath(folder / path))
        missing = workdir / path
        if missing.is_dir():
            raise UsageError(f"{key}: {missing} is a folder. Name a file in it.")
        neighbours = sorted(file.name for file in missing.parent.glob(f"*{missing.suffix}") if file.is_file())
        hint = nearest(missing.name, neighbours, most_listed=5) or f"Give its path with {key}=..."
        raise UsageError(f"{key}: {missing} does not exist. {hint}")
