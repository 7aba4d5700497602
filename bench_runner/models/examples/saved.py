"""Reads an example that was saved to a file."""

from pathlib import Path
from typing import Any

import numpy
import torch

from bench_runner.config.checkpoint_file import checkpoint_kind
from bench_runner.models.checkpoints.programs import load_exported
from bench_runner.models.checkpoints.safe_pickle import read_file
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.state import uncounted_copy
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import map_tensors


class SavedExample(ExampleSource):
    """An example that is the same for every request."""

    takes_batch = False
    takes_chunk = False

    def __init__(self, example: Any) -> None:
        self._example = map_tensors(uncounted_copy, example)

    def make(self, request: InputRequest) -> Any:
        return self._example


def read_example(file: str, is_trusted: bool) -> Any:
    """The example in a file of torch, safetensors or numpy, or in an exported program."""
    path = Path(file)
    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return example_of(load_exported(path, is_trusted), path)
    if suffix in (".npy", ".npz"):
        return _read_arrays(path)
    checkpoint_kind(path)  # raises for a file of another kind, and says what it is
    return read_file(path, is_trusted, harmless=[])


def _read_arrays(path: Path) -> Any:
    """A tensor for a single array, a tuple for arrays that were saved by position, and else a dict."""
    try:
        arrays = numpy.load(path)
        if isinstance(arrays, numpy.ndarray):
            return _tensor(arrays)
        tensors = {name: _tensor(array) for name, array in arrays.items()}
    except Exception as error:
        raise ValueError(f"{path} cannot be read as arrays of numbers: {error}. Save it again.") from None
    if all(name.startswith("arr_") for name in tensors):
        return tuple(tensors.values())
    return tensors


def _tensor(array: numpy.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def example_of(program: torch.export.ExportedProgram, path: Path) -> Any:
    """The args and kwargs that a program was exported on."""
    if not program.example_inputs:
        raise ValueError(f"{path} holds no example. Give model.input or model.example.")
    args, kwargs = program.example_inputs
    return tuple(args), dict(kwargs)


def saved_batch_size(file: str, is_trusted: bool, version: str) -> int:
    """The batch size of a saved example.

    Planning calls this in a process of its own, and caches the answer. `version` only keeps that cache up to date.
    """
    return batch_size_of(tensors_within(read_example(file, is_trusted)))
