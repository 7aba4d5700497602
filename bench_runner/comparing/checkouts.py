"""Finds the checkout that holds a config's code, and points the config at the same code in another."""

import glob
from collections.abc import Sequence
from pathlib import Path

import yaml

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
from bench_runner.separation.msst.config_file import overlap_in
from bench_runner.store.snapshots.checkout import code_path
from bench_runner.store.snapshots.roots import code_roots

# These keys can run code, but none that lies in a checkout.
_NOT_OF_A_CHECKOUT = {"model.trust_checkpoint", "model.name", "model.pickle", "model.recording"}


def require_user_code(plain: Tree) -> None:
    """Raises UsageError unless a checkout could change what the config runs."""
    if not plain["model"].get("config") and set(keys.runs_code(plain)) <= _NOT_OF_A_CHECKOUT:
        raise UsageError(f"{plain['model']['label']} has no code of yours, so a checkout would change nothing.")


def stored_checkout(plain: Tree) -> Path:
    """The top of the checkout that the config's paths lie in, or else its `workdir`."""
    tops = (checkout_of(path) for path in (*code_roots(plain), code_path(plain)))
    return (next(filter(None, tops), None) or Path(plain["workdir"])).resolve()


def checkout_at_hand(plain: Tree) -> Path:
    """The current folder's checkout if that has the model's code too, or else the stored one.

    The config may be from another clone.
    """
    top = checkout_of(Path.cwd())
    if top:
        for key, target in values_having(plain, Role.FUNCTION).items():
            if names_code(target) and _has_target(top, plain["pins"].get(key, target)):
                return top.resolve()
    return stored_checkout(plain)


def _has_target(top: Path, pinned: str) -> bool:
    file, module, _ = split_target(pinned)
    if file:
        return not file.is_absolute() and (top / file).is_file()
    name = module.partition(".")[0]
    return any((root / entry).exists() for root in (top, top / "src") for entry in (name, f"{name}.py"))


class NotInCheckout(UsageError):
    """A checkout or commit lacks a file that the config names."""

    def __init__(self, key: str, checkout: Path, file: Path) -> None:
        super().__init__(f"{key}: {file} does not exist.")
        self.file = file.relative_to(checkout)


def in_checkout(plain: Tree, checkout: Path) -> Tree:
    """The config with its code taken from the same places in another checkout."""
    moved: Tree = tree.copy(plain)

    def move(path: Path) -> Path:
        top = checkout_of(path) or Path(plain["workdir"])
        if path.is_relative_to(top):
            return checkout / path.relative_to(top)
        return checkout / path.name

    for key in keys_of(plain).having(Role.FUNCTION):
        file, _, name = split_target(tree.get(plain, key) or "")
        if file:
            pinned = Path(split_target(plain["pins"][key])[1])
            moved_file = move(file) if pinned.is_absolute() else checkout / pinned
            if not moved_file.is_file():
                raise NotInCheckout(key, checkout, moved_file)
            tree.put(moved, key, f"{moved_file}:{name}")
    root = plain["model"].get("root")
    if root:
        moved["model"]["root"] = str(move(Path(root)) if checkout_of(Path(root)) else checkout)
    workdir = move(Path(plain["workdir"]))
    moved["workdir"] = str(workdir if workdir.is_dir() else checkout)
    return moved


def with_files_from(folder: Path, plain: Tree, checkouts: Sequence[Path]) -> Tree:
    """The config with the model's YAML, checkpoint and saved example from `folder`, as they are there now.

    Its paths may lie in any of `checkouts`. A file outside them is the same for both sides.
    """
    model = plain["model"]
    overrides = []
    named = {key: path for key, path in keys.files_by_content(plain).items() if key.startswith("model.")}
    named |= {f"model.{key}": model[key] for key in ("config", "name") if str(model.get(key)).startswith("/")}
    for key, name in named.items():
        top = next((top for top in checkouts if Path(name).is_relative_to(top)), None)
        if top and key not in ("model.pickle", "model.recording"):
            file = folder / Path(name).relative_to(top)
            if not file.exists():
                raise NotInCheckout(key, folder, file)
            overrides.append(f"{key}={quoted(str(file))}")
    if model["source"] == "dora":
        overrides.append(f"model.sig={quoted(model['sig'])}")
    if not overrides:
        return plain
    stored = tree.copy(plain)
    if model["source"] == "msst":  # An overlap that came from the old YAML is to come from the new one.
        for options in filter(None, stored["suite"].values()):
            if "overlap" in options and options["overlap"] == overlap_in(model["contents"]):
                options["overlap"] = None
    (experiment,) = Planner(Composer(), overrides, multirun=False).derive([stored]).experiments
    return experiment.plain | {key: plain[key] for key in ("launcher", "output_dir", "name")}


def differing_model_file(plain: Tree, folder_a: Path, folder_b: Path) -> Path | None:
    """The file of a config folder that named the model, if the sides differ in it."""
    if plain["model"].get("config") or not plain["model"]["label"]:
        return None
    for above in ("", "*/", "*/*/"):
        for file in folder_a.glob(f"{above}model/{glob.escape(plain['model']['label'])}.yaml"):
            twin = folder_b / file.relative_to(folder_a)
            if twin.is_file() and yaml.safe_load(read_yaml_text(file)) != yaml.safe_load(read_yaml_text(twin)):
                return file.relative_to(folder_a)
    return None
