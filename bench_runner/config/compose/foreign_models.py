"""Lets `model=NAME` choose a file of a Hydra project's own `conf/model/`, with that file's keys as `model.KEY`."""

import re
from dataclasses import replace
from pathlib import Path

from bench_runner.config.compose.grid import Axes, Point
from bench_runner.config.compose.overrides import Change
from bench_runner.core.yaml_file import read_yaml_text
from bench_runner.models.sources.hydra.spec import HydraModel

_LISTED = re.compile(r"[-\[,]\s*([\w-]+)")  # as in a defaults list


def _top_keys(path: Path) -> set[str]:
    return set(re.findall(r"^(\w+)\s*:", read_yaml_text(path), re.MULTILINE))


def models_in(conf_dir: Path) -> dict[str, Path]:
    """By name. Ours have a `source`. One that only extends another has no `_target_` itself."""
    files = {path.stem: path for path in sorted(conf_dir.glob("model/*.yaml")) if path.is_file()}
    texts = {name: path.read_bytes().replace(b"\0", b"") for name, path in files.items()}
    if not any(b"_target_" in text for text in texts.values()):
        return {}
    others = {name: path for name, path in files.items() if "source" not in _top_keys(path)}
    found = {name for name in others if b"_target_" in texts[name]}
    for _ in others:
        found |= {name for name in others if found & set(_LISTED.findall(read_yaml_text(others[name])))}
    return {name: path for name, path in others.items() if name in found}


def is_of_a_project(conf_dir: Path) -> bool:
    """Then its main config and its other groups are not meant for us."""
    return (conf_dir / "config.yaml").is_file() and bool(models_in(conf_dir))


def _our_key(key: str, path: Path) -> str:
    """A key that the file has too is the file's."""
    section, _, rest = key.partition(".")
    name = rest.partition(".")[0]
    is_theirs = name not in HydraModel.model_fields or name in _top_keys(path) - {"kwargs"}
    return f"model.kwargs.{rest}" if section == "model" and rest and is_theirs else key


def _file_of(point: Point, models: dict[str, Path]) -> Path | None:
    return next((models.get(str(one.value)) for one in point if one.key == "model"), None)


def in_our_keys(point: Point, axes: Axes, models: dict[str, Path]) -> tuple[Point, Axes]:
    """With the file's keys under `model.kwargs`."""
    if (path := _file_of(point, models)) is None:
        return point, axes

    def renamed(one: Change) -> Change:
        if one.key == "variants" and isinstance(one.value, list):
            return replace(one, value=[_our_key(str(key), path) for key in one.value])
        return one if (key := _our_key(one.key, path)) == one.key else Change(key, one.value, "++")

    return tuple(map(renamed, point)), {_our_key(key, path): axis for key, axis in axes.items()}


def as_hydra_source(point: Point, models: dict[str, Path]) -> Point:
    if (path := _file_of(point, models)) is None:
        return point
    own = Change("model", "hydra"), Change("model.config", str(path)), Change("model.label", path.stem)
    return (*own, *(one for one in point if one.key != "model"))
