"""Reads and writes the YAML files of Music-Source-Separation-Training, without executing any tag."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import describe_yaml_error, read_yaml_text

TUPLE = "__tuple__"  # JSON has no tuples, and the roformers' type checks refuse a list in place of one.
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    pass


def _refuse(loader: yaml.SafeLoader, node: yaml.Node) -> None:
    problem = f"the tag {node.tag.replace(_TAG, '!!')} is refused, since only !!python/tuple is safe to load"
    raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark)


def _tuple(loader: _Loader, node: Any) -> Tree:
    return {TUPLE: loader.construct_sequence(node, deep=True)}


_Loader.add_constructor(_TAG + "python/tuple", _tuple)
_Loader.add_constructor(_TAG + "timestamp", lambda loader, node: node.value)
_Loader.add_constructor(None, _refuse)
# PyYAML reads 1e-3 as text.
_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")


def read_msst_file(path: Path) -> Tree:
    text = read_yaml_text(path)
    if text.lstrip().startswith(("<", "version https://git-lfs")):
        raise UsageError(f"{path} is a web page or a Git LFS pointer, not a config. Download the file itself.")
    try:
        contents = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UsageError(describe_yaml_error(path, text, error)) from None
    if not isinstance(contents, dict) or not isinstance(contents.get("training"), dict):
        raise UsageError(f"{path} has no `training` section, so it is not a config of MSST.")
    return contents


def to_msst_yaml(contents: Tree) -> str:
    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            return tuple(restore(value[TUPLE])) if TUPLE in value else {k: restore(v) for k, v in value.items()}
        return [restore(item) for item in value] if isinstance(value, list) else value

    return yaml.dump(restore(contents), sort_keys=False)


def arguments_in(contents: Tree) -> Tree:
    """The section with the model's arguments, wherever this type of model keeps them."""
    return contents.get(_arguments_key(contents)) or {}


def _arguments_key(contents: Tree) -> str:
    name = contents.get("model")
    return name if isinstance(name, str) else "model" if name else "kwargs"


def with_arguments(contents: Tree, arguments: Tree) -> Tree:
    """The contents with changes to the model's arguments."""
    changed: Tree = tree.copy(contents)
    section = changed.setdefault(_arguments_key(changed), {})
    for key, value in arguments.items():
        was_tuple = isinstance(section.get(key), dict) and TUPLE in section[key]
        section[key] = {TUPLE: value} if was_tuple and isinstance(value, list) else value
    return changed


@dataclass(frozen=True)
class MsstAudio:
    chunk_size: int | None
    channels: int
    sample_rate: int
    stems: int
    hop: int | None

    @classmethod
    def of(cls, contents: Tree, where: str) -> "MsstAudio":
        def first(*keys: str, is_required: bool = False) -> Any:
            key = next((key for key in keys if tree.get(contents, key) is not None), None)
            value = tree.get(contents, key) if key else None
            if key is None and is_required:
                raise UsageError(f"{where} has none of {', '.join(keys)}. Add one.")
            if key and (type(value) not in (int, float) or value <= 0 or value != int(value)):  # type: ignore[operator, arg-type]
                raise UsageError(f"{where}: {key} is {value!r}, and must be a whole number above zero.")
            return value and int(value)

        rate = first("audio.sample_rate", "training.samplerate", is_required=True)
        training = contents["training"]
        segment = training.get("segment")
        instruments = training.get("instruments") or [None]
        return cls(
            first("audio.chunk_size") or (int(rate * segment) if isinstance(segment, int | float) else None),
            first("audio.num_channels", "training.channels", is_required=True),
            rate,
            1
            if training.get("target_instrument")
            else len(tree.get(contents, f"training.instruments.{TUPLE}", instruments)),
            first("model.stft_hop_length", "model.hop_size", "model.hop_length", "audio.hop_length"),
        )


def overlap_in(contents: Tree) -> float | None:
    count = tree.get(contents, "inference.num_overlap")
    return 1 - 1 / count if type(count) is int and count else None
