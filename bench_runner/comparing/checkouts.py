"""Points a side of a live comparison at a checkout or a commit, and makes sure that its code came from there."""

import glob
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from bench_runner.comparing.commits import Repository
from bench_runner.config import keys
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.overrides import quoted
from bench_runner.config.keys import keys_of, values_having
from bench_runner.config.planning.planner import Planner
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import checkout_of, names_code, split_target
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import read_yaml_text
from bench_runner.protocol import ImportedModule
from bench_runner.separation.msst.config_file import overlap_in
from bench_runner.store.snapshots.checkout import code_path
from bench_runner.store.snapshots.survey import code_roots


@dataclass(frozen=True)
class Origin:
    """Where a side's code is to come from."""

    checkout: Path
    commit: str | None = None  # of that checkout's repository, in place of its working tree
    ref: str | None = None  # as it was typed
    is_named: bool = False  # by the user, and not only as the other of a side that is
    rivals: tuple[Path, ...] = ()  # other checkouts of the project
    import_from: tuple[str, ...] = ()  # folders within it
    carried: tuple[str, ...] = ()  # files that a commit takes from the working tree

    def unpack(self, parent: Path) -> Path:
        assert self.commit
        folder = Repository(self.checkout).unpack(self.commit, parent)
        for name in self.carried:
            copy = folder / name
            if copy.parent.resolve().is_relative_to(folder):  # Or it links to the working tree already.
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy(self.checkout / name, copy)
        return folder

    def check(self, side: str, folder: Path, imported: Sequence[ImportedModule], has_own_files: bool) -> list[str]:
        """`folder` has its files. Raises if code came from elsewhere, and returns notes on that which git lacks."""
        untracked, has_own = [], False
        for one in imported:
            file, real = Path(one["file"]), Path(one["file"]).resolve()
            if real.is_relative_to(folder):
                has_own |= not self.commit or str(real.relative_to(folder)) not in self.carried
            elif self.commit and file.is_relative_to(folder):
                untracked.append(file.relative_to(folder))
            elif root := self._rightful_root(one, real, folder):
                raise UsageError(
                    f"{side} was to run {self}, but it imported {one['module']} from {real}, as an install of the "
                    f"project or PYTHONPATH has it do. Add --import-from {root}"
                )
        if self.is_named and not (has_own or has_own_files):
            raise UsageError(
                f"{side} was to run {self}, but it imported no code from there. Is the model committed in it?"
            )
        built = [file for file in untracked if file.suffix != ".py"]
        if built and self.commit and Repository(self.checkout).changes_native_code(self.commit):
            raise UsageError(
                f"{side} was to run {self}, but {built[0]} was built from other sources than it has. "
                f"Build that commit in a folder of its own, and give --{side.lower()}-checkout."
            )
        notes = [f"{file} is not in git, so the working tree's was imported." for file in untracked[:3]]
        return notes + [f"{name} was carried over from the working tree." for name in self.carried if self.commit]

    def _rightful_root(self, one: ImportedModule, real: Path, folder: Path) -> Path | None:
        """Within the checkout. None if the module is no part of the project."""
        if one["twin_root"]:
            return Path(one["twin_root"]).relative_to(folder)
        holder = next((top for top in (self.checkout, *self.rivals) if real.is_relative_to(top)), None)
        if holder is None or not (holder / ".git").exists():
            return None
        root = real.parents[one["module"].count(".") + (real.stem == "__init__")]
        return root.relative_to(holder) if root.is_relative_to(holder) else Path()

    def __str__(self) -> str:
        if not self.commit:
            return str(self.checkout)
        return self.commit[:7] + (f" ({self.ref})" if self.ref and not self.commit.startswith(self.ref) else "")


def require_own_code(plain: Tree) -> None:
    has_config = plain["model"].get("config")
    if not has_config and not set(keys.runs_code(plain)) - {"model.trust_checkpoint", "model.name", "model.pickle"}:
        raise UsageError(f"{plain['model']['label']} has no code of yours, so a checkout would change nothing.")


def stored_checkout(plain: Tree) -> Path:
    """The one that the config names."""
    tops = (checkout_of(path) for path in (*code_roots(plain), code_path(plain)))
    return (next(filter(None, tops), None) or Path(plain["workdir"])).resolve()


def checkout_at_hand(plain: Tree) -> Path:
    """The current folder's, if that has the model's code too. The config may be from another clone."""
    if top := checkout_of(Path.cwd()):
        for key, target in values_having(plain, Role.FUNCTION).items():
            if names_code(target) and _has_target(top, plain["pins"].get(key, target)):
                return top.resolve()
    return stored_checkout(plain)


def _has_target(top: Path, pinned: str) -> bool:
    file, module, _ = split_target(pinned)
    if file:
        return not file.is_absolute() and (top / file).is_file()
    name = module.partition(".")[0]
    return any((root / own).exists() for root in (top, top / "src") for own in (name, f"{name}.py"))


class NotInCheckout(UsageError):
    def __init__(self, key: str, checkout: Path, file: Path) -> None:
        super().__init__(f"{key}: {file} does not exist.")
        self.file = file.relative_to(checkout)


def in_checkout(plain: Tree, checkout: Path) -> Tree:
    """The config with its code taken from the same places in another checkout."""
    moved: Tree = tree.copy(plain)

    def move(path: Path) -> Path:
        top = checkout_of(path) or Path(plain["workdir"])
        return checkout / path.relative_to(top) if path.is_relative_to(top) else checkout / path.name

    for key in keys_of(plain).having(Role.FUNCTION):
        file, _, name = split_target(tree.get(plain, key) or "")
        if file:
            pinned = Path(split_target(plain["pins"][key])[1])
            own = move(file) if pinned.is_absolute() else checkout / pinned
            if not own.is_file():
                raise NotInCheckout(key, checkout, own)
            tree.put(moved, key, f"{own}:{name}")
    if root := plain["model"].get("root"):
        moved["model"]["root"] = str(move(Path(root)) if checkout_of(Path(root)) else checkout)
    workdir = move(Path(plain["workdir"]))
    moved["workdir"] = str(workdir if workdir.is_dir() else checkout)
    return moved


def with_own_files(plain: Tree, tops: Sequence[Path], folder: Path) -> Tree:
    """The config with the model's YAML, checkpoint and saved example from `folder`, as they are there now.

    `tops` are the checkouts that its paths may lie in. A file outside them is the same for both sides.
    """
    model, overrides = plain["model"], []
    named = {key: path for key, path in keys.files_by_content(plain).items() if key.startswith("model.")}
    named |= {f"model.{key}": model[key] for key in ("config", "name") if str(model.get(key)).startswith("/")}
    for key, name in named.items():
        top = next((top for top in tops if Path(name).is_relative_to(top)), None)
        if top and key != "model.pickle":
            if not (own := folder / Path(name).relative_to(top)).exists():
                raise NotInCheckout(key, folder, own)
            overrides.append(f"{key}={quoted(str(own))}")
    if model["source"] == "dora":
        overrides.append(f"model.sig={quoted(model['sig'])}")
    if not overrides:
        return plain
    stored = tree.copy(plain)
    for options in filter(None, stored["suite"].values()) if model["source"] == "msst" else ():
        if "overlap" in options and options["overlap"] == overlap_in(model["contents"]):
            options["overlap"] = None
    (experiment,) = Planner(Composer(), overrides, multirun=False).derive([stored]).experiments
    return experiment.plain | {key: plain[key] for key in ("launcher", "output_dir", "name")}


def differing_own_config(plain: Tree, folders: Sequence[Path]) -> Path | None:
    """A file of a config folder that named the model, if the sides differ in it. A signature holds only its values."""
    if plain["model"].get("config") or not plain["model"]["label"]:
        return None
    for pattern in (f"{above}model/{glob.escape(plain['model']['label'])}.yaml" for above in ("", "*/", "*/*/")):
        for file in folders[0].glob(pattern):
            twin = folders[1] / file.relative_to(folders[0])
            if twin.is_file() and yaml.safe_load(read_yaml_text(file)) != yaml.safe_load(read_yaml_text(twin)):
                return file.relative_to(folders[0])
    return None
