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
_HOP_KEYS = ("model.stft_hop_length", "model.hop_size", "model.hop_length", "audio.hop_length")


class _Loader(yaml.SafeLoader):
    """Reads MSST's one Python tag, that of tuples, and refuses all others."""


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
    """A file's contents as JSON values, with each tuple as `{TUPLE: [...]}`."""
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
    """The text of a file that MSST reads as these contents."""
    return yaml.dump(_with_tuples(contents), sort_keys=False)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_tuples(item) for item in value]
    if not isinstance(value, dict):
        return value
    if TUPLE in value:
        return tuple(_with_tuples(value[TUPLE]))
    return {key: _with_tuples(item) for key, item in value.items()}


def arguments_in(contents: Tree) -> Tree:
    """The section with the model's arguments, wherever this type of model keeps them."""
    return contents.get(_arguments_key(contents)) or {}


def _arguments_key(contents: Tree) -> str:
    model = contents.get("model")
    if isinstance(model, str):  # As in Demucs' configs, it names the section.
        return model
    if model:
        return "model"
    return "kwargs"


def with_arguments(contents: Tree, arguments: Tree) -> Tree:
    """The contents with changes to the model's arguments. A list that replaces a tuple becomes a tuple."""
    changed: Tree = tree.copy(contents)
    section = changed.setdefault(_arguments_key(changed), {})
    for key, value in arguments.items():
        was_tuple = isinstance(section.get(key), dict) and TUPLE in section[key]
        if was_tuple and isinstance(value, list):
            value = {TUPLE: value}
        section[key] = value
    return changed


@dataclass(frozen=True)
class MsstAudio:
    """The sizes of the signal that a file states, under whichever keys its type of model uses."""

    chunk_size: int | None
    channels: int
    sample_rate: int
    stems: int
    hop: int | None

    @classmethod
    def of(cls, contents: Tree, where: str) -> "MsstAudio":
        """`where` names the file, for messages."""
        sample_rate = _required_count(contents, ("audio.sample_rate", "training.samplerate"), where)
        chunk_size = _count(contents, ("audio.chunk_size",), where)
        segment_s = contents["training"].get("segment")
        if chunk_size is None and isinstance(segment_s, int | float):
            chunk_size = int(sample_rate * segment_s)
        return cls(
            chunk_size=chunk_size,
            channels=_required_count(contents, ("audio.num_channels", "training.channels"), where),
            sample_rate=sample_rate,
            stems=_count_stems(contents),
            hop=_count(contents, _HOP_KEYS, where),
        )


def _count(contents: Tree, keys: tuple[str, ...], where: str) -> int | None:
    """The value of the first of the keys that is set, which must be a whole number above zero."""
    for key in keys:
        value = tree.get(contents, key)
        if value is None:
            continue
        if type(value) not in (int, float) or value <= 0 or value != int(value):
            raise UsageError(f"{where}: {key} is {value!r}, and must be a whole number above zero.")
        return int(value)
    return None


def _required_count(contents: Tree, keys: tuple[str, ...], where: str) -> int:
    count = _count(contents, keys, where)
    if count is None:
        raise UsageError(f"{where} has none of {', '.join(keys)}. Add one.")
    return count


def _count_stems(contents: Tree) -> int:
    names = stem_names(contents)
    if names is None:
        return 1
    return len(names)


def stem_names(contents: Tree) -> list[str] | None:
    """The names of the stems that the model returns, if the file has them."""
    training = contents["training"]
    if training.get("target_instrument"):
        return [str(training["target_instrument"])]
    names = training.get("instruments")
    if not names:
        return None
    if isinstance(names, dict):
        names = names.get(TUPLE, names)
    return list(map(str, names))


def overlap_in(contents: Tree) -> float | None:
    """The share of a chunk that overlaps the next one when MSST separates a track, if the file says."""
    count = tree.get(contents, "inference.num_overlap")
    if type(count) is int and count:
        return 1 - 1 / count
    return None
