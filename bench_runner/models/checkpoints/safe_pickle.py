"""Reads a checkpoint without running any code that it names.

Real checkpoints hold more than tensors: the training's config, numpy scores, paths. None of that is
needed here, so those types are read as inert stand-ins, and their libraries need not be installed.
"""

import pickle
import re
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bench_runner.config.checkpoint_file import checkpoint_kind, shards_of


class Inert:
    """Stands in for a pickled object, and drops its arguments and its state."""

    pickled_as = ""

    def __new__(cls, *_: Any, **__: Any) -> "Inert":
        return object.__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class _Mapping:
    """Stands in for a subclass of dict, since torch's unpickler fills only plain dictionaries."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


_INERT = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "typing": "Any",
    "builtins": "dict list tuple int float str bool range slice frozenset",
    "datetime": "date datetime time timedelta timezone",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "torch.torch_version": "TorchVersion",
    "omegaconf.base": "Metadata ContainerMetadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
    "ml_collections.config_dict.config_dict": "ConfigDict FieldReference",
    "demucs.demucs": "Demucs",
    "demucs.hdemucs": "HDemucs",
    "demucs.htdemucs": "HTDemucs",
}
_MAPPINGS = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_INERT_NAMES = [f"{module}.{name}" for module, names in _INERT.items() for name in names.split()]
_HARMLESS: list[Any] = [
    Fraction,
    *((type("Inert", (Inert,), {"pickled_as": name}), name) for name in _INERT_NAMES),
    *((_Mapping, name) for name in _MAPPINGS),
]


def class_name(cls: Any) -> str:
    """The name of a class that a checkpoint holds, whether it was read as itself or as a stand-in."""
    return str(getattr(cls, "pickled_as", None) or cls.__name__).rpartition(".")[2]


def read_checkpoint(path: Path, trust: bool) -> Any:
    """The contents of a checkpoint file, or the merged shards that an index lists."""
    shards = shards_of(path)
    if not shards:
        return read_file(path, trust)
    merged = {}
    for shard, keys in shards.items():
        state = read_file(shard, trust)
        for key in keys:
            if not isinstance(state, dict) or key not in state:
                raise ValueError(f"{shard} lacks {key}, which {path.name} lists for it. Fetch all shards again.")
            merged[key] = state[key]
    return merged


def read_file(path: Path, trust: bool, harmless: list[Any] = _HARMLESS) -> Any:
    """The contents of one file. Without `trust`, a pickle may hold only tensors, plain values and `harmless`."""
    if checkpoint_kind(path) == "safetensors":
        return safetensors.torch.load_file(path)
    try:
        with torch.serialization.safe_globals(harmless):
            return torch.load(path, map_location="cpu", weights_only=not trust)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        if re.search(r"EOF|Ran out of input|truncated|failed reading", f"{type(error).__name__} {error}"):
            raise ValueError(f"{path} is cut off or damaged. Fetch it again.") from error
        if trust or not isinstance(error, pickle.UnpicklingError):
            raise
        match = re.search(r"GLOBAL (\S+)", str(error))
        refused = match[1] if match else "pickled objects"
        raise ValueError(
            f"{path} holds {refused}, and loading that could run any code. "
            "If you trust the file, add model.trust_checkpoint=true."
        ) from error
