"""Composes a Hydra project's config in this process, and takes the model's part out of it."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench_runner.config.compose.composer import MAIN_CONFIG, UNUSED_KEYS, load_foreign
from bench_runner.config.compose.interpolation import check_effort, resolved
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

MODEL_GROUPS = ("model", "models")
TARGET = "_target_"


@dataclass(frozen=True)
class Request:
    """The keys of `model=hydra` that say what to compose."""

    path: str  # of the model's file, or the main one
    key: str | None
    overrides: list[str]
    kwargs: Tree

    @property
    def config_dir(self) -> Path:
        """The folder of the project's main config."""
        folder = Path(self.path).parent
        if folder.name in MODEL_GROUPS:
            return folder.parent
        return folder


class Composed(NamedTuple):
    contents: Tree  # the model's part of the config, resolved
    unused_keys: list[str]  # of the project's `hydra` section, which have no effect here


def compose(request: Request) -> Composed:
    path = Path(request.path)
    config_dir = request.config_dir
    files = [path, *config_dir.glob("*/*.yaml"), *config_dir.glob("*.yaml")]
    edited_ns = max(file.stat().st_ctime_ns for file in files)
    config = dict(_whole_config(path, config_dir, tuple(request.overrides), edited_ns))
    unused_keys = config.pop(UNUSED_KEYS, [])
    return Composed(_model_part(config, request), unused_keys)


@lru_cache(64)
def _whole_config(path: Path, config_dir: Path, overrides: tuple[str, ...], edited_ns: int) -> Tree:
    """The composed config. `edited_ns` only keeps the cache up to date.

    A file of the model's group is composed into the project's main config, which it may refer to.
    """
    if path.suffix != ".yaml":
        raise UsageError(f"Hydra reads only .yaml files. Rename {path} to {path.stem}.yaml.")
    main = config_dir / f"{MAIN_CONFIG}.yaml"
    if path.parent == config_dir or not main.is_file():
        return load_foreign(config_dir, str(path.relative_to(config_dir)), list(overrides), True)
    group = path.parent.name
    choice = f"{group}={json.dumps(path.stem, ensure_ascii=False)}"
    try:
        return load_foreign(config_dir, main.name, [choice, *overrides], True)
    except UsageError as error:
        if f"+{group}=" not in str(error):  # Hydra's advice for a group that is not among the defaults
            raise
    return load_foreign(config_dir, main.name, [f"+{choice}", *overrides], True)


def _model_part(config: Tree, request: Request) -> Tree:
    """The model's node, with the changes of `model.kwargs`, and its interpolations resolved."""
    key = _model_key(config, request)
    config = tree.copy(config)
    node = tree.get(config, key) if key else config
    for name, value in tree.leaves(request.kwargs):
        try:
            tree.put(node, name, value)
        except KeyError as error:
            raise UsageError(f"Cannot set model.kwargs.{name}: {error.args[0]} has no such part.") from None
    check_effort(config, {key: node} if key else config)
    try:
        return resolved(lambda: OmegaConf.select(OmegaConf.create(config), key), lambda key: True, needs_all=True)
    except OmegaConfBaseException as error:
        within_model = str(error.full_key).removeprefix(f"{key}.")
        raise UsageError(
            f"In {request.path}, {error.full_key} has no value: {str(error).splitlines()[0]}. Give it one with "
            f"+model.kwargs.{within_model}=..., or name the project's main config as model.config."
        ) from None


def _model_key(config: Tree, request: Request) -> str:
    """The dotted key of the node with the model's `_target_`. It is empty for the top."""
    with_target = [key.removesuffix(TARGET).rstrip(".") for key, _ in tree.leaves(config) if key.endswith(TARGET)]
    key = request.key or next((key for key in ("", *MODEL_GROUPS) if key in with_target), "")
    if key in with_target:
        return key
    problem = f"{request.path} has no _target_ at {key or 'its top or under model'}."
    if with_target:
        raise UsageError(f"{problem} Set model.key to one of {', '.join(with_target[:8])}.")
    raise UsageError(f"{problem} Name a file that has one.")
