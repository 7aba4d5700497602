"""Reads an example that was saved to a file."""

from pathlib import Path
from typing import Any

import numpy
import torch

from bench_runner.config.checkpoint_file import checkpoint_kind
from bench_runner.models.checkpoints.programs import load_exported
from bench_runner.models.checkpoints.safe_pickle import read_file
from bench_runner.models.examples.resizing import items_of
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.state import uncounted_copy
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import map_tensors


class SavedExample(ExampleSource):
    takes_batch = takes_chunk = False

    def __init__(self, example: Any) -> None:
        self._example = map_tensors(uncounted_copy, example)

    def make(self, asked: InputRequest) -> Any:
        return self._example


def read_example(file: str, is_trusted: bool) -> Any:
    path = Path(file)
    if (suffix := path.suffix.lower()) == ".pt2":
        return example_of(load_exported(path, is_trusted), path)
    if suffix not in (".npy", ".npz"):
        checkpoint_kind(path)
        return read_file(path, is_trusted, harmless=[])
    try:
        arrays = numpy.load(path)
        if isinstance(arrays, numpy.ndarray):
            return _tensor(arrays)
        named = {name: _tensor(array) for name, array in arrays.items()}
    except Exception as error:
        raise ValueError(f"{path} cannot be read as arrays of numbers: {error}. Save it again.") from None
    return tuple(named.values()) if all(name.startswith("arr_") for name in named) else named


def _tensor(array: numpy.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def example_of(program: torch.export.ExportedProgram, path: Path) -> Any:
    if not program.example_inputs:
        raise ValueError(f"{path} holds no example. Give model.input or model.example.")
    return tuple(program.example_inputs[0]), dict(program.example_inputs[1])


def items_in(file: str, is_trusted: bool, version: str) -> int:
    """For planning."""
    return items_of(tensors_within(read_example(file, is_trusted)))
