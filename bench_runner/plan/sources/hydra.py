"""Copies a model's part of the user's own Hydra config into ours, as their program would compose it."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench_runner import tree
from bench_runner.errors import UsageError
from bench_runner.files.targets import checkout_of
from bench_runner.plan.compose.composer import MAIN_CONFIG, load_foreign
from bench_runner.plan.compose.interpolation import check_effort
from bench_runner.plan.pins import Pinner
from bench_runner.tree import Tree

_GROUPS = ("model", "models")
_TARGET = "_target_"


def resolve(plain: Tree, pinner: Pinner) -> None:
    model = plain["model"]
    if model["contents"] is None:
        path = pinner.locate(plain, "model.config")
        folder = path.parents[path.parent.name in _GROUPS]
        edited_ns = max(file.stat().st_ctime_ns for file in (path, *folder.glob("*/*.yaml"), *folder.glob("*.yaml")))
        whole = _composed(path, folder, tuple(model["overrides"]), edited_ns)
        model["contents"] = contents = _contents(whole, model, path)
        model["label"] = path.stem if model["label"] in (None, "hydra") else model["label"]
        model["root"] = model["root"] or str(_import_folder(folder, contents[_TARGET], plain["workdir"]))
    if model["root"]:
        pinner.locate(plain, "model.root", is_folder=True)


@lru_cache(64)
def _composed(path: Path, folder: Path, overrides: tuple[str, ...], edited_ns: int) -> Tree:
    """An option of the model's group goes into the project's main config, which it may refer to."""
    if path.suffix != ".yaml":
        raise UsageError(f"Hydra reads only .yaml files. Rename {path} to {path.stem}.yaml.")
    if path.parent == folder or not (main := folder / f"{MAIN_CONFIG}.yaml").is_file():
        return load_foreign(folder, str(path.relative_to(folder)), list(overrides))
    choice = f"{path.parent.name}={json.dumps(path.stem, ensure_ascii=False)}"
    try:
        return load_foreign(folder, main.name, [choice, *overrides])
    except UsageError as error:
        if f"+{path.parent.name}=" not in str(error):  # Hydra's advice for a group that is not among the defaults
            raise
    return load_foreign(folder, main.name, [f"+{choice}", *overrides])


def _contents(whole: Tree, model: Tree, path: Path) -> Tree:
    holders = [key.removesuffix(_TARGET).rstrip(".") for key, _ in tree.leaves(whole) if key.endswith(_TARGET)]
    key = model["key"] or next((one for one in ("", *_GROUPS) if one in holders), "")
    if key not in holders:
        hint = f"Set model.key to one of {', '.join(holders[:8])}." if holders else "Name a file that has one."
        raise UsageError(f"{path} has no _target_ at {key or 'its top or under model'}. {hint}")
    whole = tree.copy(whole)
    for name, value in tree.leaves(model["kwargs"]):
        _change(tree.get(whole, key) if key else whole, name, value)
    node = tree.get(whole, key) if key else whole
    check_effort(whole, {key: node} if key else whole)
    try:
        config = OmegaConf.create(whole)
        chosen: DictConfig = OmegaConf.select(config, key) if key else config
        return cast(Tree, OmegaConf.to_container(chosen, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        own = str(error.full_key).removeprefix(f"{key}.")
        raise UsageError(
            f"In {path}, {error.full_key} has no value: {str(error).splitlines()[0]}. Give it one with "
            f"+model.kwargs.{own}=..., or name the project's main config as model.config."
        ) from None


def _change(node: Tree, name: str, value: Any) -> None:
    try:
        tree.put(node, name, value)
    except KeyError as error:
        raise UsageError(f"Cannot set model.kwargs.{name}: {error.args[0]} has no such part.") from None


def _import_folder(conf: Path, target: str, workdir: str) -> Path:
    """The nearest folder around the config that has the target's code. A folder of configs may share its name."""
    package, inner, *_ = (*re.findall(r"\w+", str(target)), "_", "_")
    top = checkout_of(conf) or conf.parent
    around = [folder for folder in (conf, *conf.parents) if folder.is_relative_to(top)]
    folders = [own for place in (*around, Path(workdir)) for own in (place, place / "src")]
    sure = (f"{package}.py", f"{package}/__init__.py", f"{package}/{inner}.py", f"{package}/{inner}/**/*.py")
    for signs in (sure, (f"{package}/*.py",)):  # The second finds the package of a misspelt module.
        for folder in folders:
            if any(next(folder.glob(sign), None) for sign in signs):
                return folder
    return top
