"""Reads the pickles of an export. Like model.py, they can run code. This module imports torch only to read one."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench_runner.portable import needs
from bench_runner.portable.weights_file import DamagedExport

if TYPE_CHECKING:
    from torch import nn

HOME = "bench_runner.portable."  # what the files call this package, whatever its copy is named


def read(file: Path, is_mapped: bool = False) -> Any:
    """Loads a pickle, once the releases that its `.needs` file lists are known to be installed.

    Weights are mapped from the file that holds them. `is_mapped` also maps the tensors of the pickle itself.
    """
    from bench_runner.portable import unpickling

    for part in (file, file.with_suffix(".needs")):
        if not part.is_file():
            raise DamagedExport(part, "is missing")
    listed = file.with_suffix(".needs").read_text().splitlines()
    needs.packages(exactly=dict(line.split("==") for line in listed))
    return unpickling.load(file, HOME, is_mapped)


class SavedModel:
    """A module in a file, which is read when it is first needed. `part` names a member of a bag of models."""

    def __init__(self, file: Path, part: str = "") -> None:
        self.file = file
        self.part = part

    @cached_property
    def module(self) -> "nn.Module":
        module: nn.Module = read(self.file)
        return module.get_submodule(self.part) if self.part else module

    def __call__(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def valid_length(self, length: int) -> int:
        """How much input a separator wants, to return that many samples."""
        for module in (self.module, getattr(self.module, "inner", None)):
            if valid_length := getattr(module, "valid_length", None):
                return int(valid_length(length))
        return length
