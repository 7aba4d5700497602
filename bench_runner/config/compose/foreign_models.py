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
    """Returns a Hydra project's model files by name: those that have a `_target_`, or extend one that has.

    A file with a `source` is written for bench-runner, and is not among them.
    """
    files = {path.stem: path for path in sorted(conf_dir.glob("model/*.yaml")) if path.is_file()}
    with_target = {name for name, path in files.items() if _has_target(path)}
    if not with_target:
        return {}
    candidates = {name: path for name, path in files.items() if "source" not in _top_keys(path)}
    models = with_target & candidates.keys()
    for _ in candidates:  # Each pass follows one more `defaults` list, and no chain is longer than this.
        models |= {name for name, path in candidates.items() if models & _listed_names(path)}
    return {name: path for name, path in candidates.items() if name in models}


def _has_target(path: Path) -> bool:
    return b"_target_" in path.read_bytes().replace(b"\0", b"")  # UTF-16 has a zero byte beside each letter.


def _listed_names(path: Path) -> set[str]:
    return set(_LISTED.findall(read_yaml_text(path)))


def is_hydra_project(conf_dir: Path) -> bool:
    """Returns whether a folder is another application's, whose main config and other groups are not meant for us."""
    return (conf_dir / "config.yaml").is_file() and bool(models_in(conf_dir))


def _under_kwargs(key: str, model_file: Path) -> str:
    """Returns `model.KEY` as `model.kwargs.KEY`, unless it is a key of bench-runner's that the file does not have."""
    section, _, rest = key.partition(".")
    if section != "model" or not rest:
        return key
    name = rest.partition(".")[0]
    if name not in HydraModel.model_fields or name in _top_keys(model_file) - {"kwargs"}:
        return f"model.kwargs.{rest}"
    return key


def _model_file(point: Point, models: dict[str, Path]) -> Path | None:
    """Returns the file of the point's model, if that is one of a Hydra project's."""
    for change in point:
        if change.key == "model":
            return models.get(str(change.value))
    return None


def with_keys_under_kwargs(point: Point, axes: Axes, models: dict[str, Path]) -> tuple[Point, Axes]:
    """Returns a point and its axes with the keys of a Hydra project's model file moved under `model.kwargs`."""
    model_file = _model_file(point, models)
    if model_file is None:
        return point, axes

    def moved(change: Change) -> Change:
        if change.key == "variants" and isinstance(change.value, list):
            return replace(change, value=[_under_kwargs(str(key), model_file) for key in change.value])
        key = _under_kwargs(change.key, model_file)
        if key == change.key:
            return change
        return Change(key, change.value, prefix="++")

    moved_axes = {_under_kwargs(key, model_file): axis for key, axis in axes.items()}
    return tuple(moved(change) for change in point), moved_axes


def as_hydra_source(point: Point, models: dict[str, Path]) -> Point:
    """Returns a point with `model=NAME` of a Hydra project written as `model=hydra model.config=FILE`."""
    model_file = _model_file(point, models)
    if model_file is None:
        return point
    return (
        Change("model", "hydra"),
        Change("model.config", str(model_file)),
        Change("model.label", model_file.stem),
        *(change for change in point if change.key != "model"),
    )
