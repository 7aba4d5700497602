"""Reads the pickles of an export. Like model.py, they can run code."""

import pickle
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from bench_runner.portable import needs

HOME = "bench_runner.portable."  # what the files call this package, whatever its copy is named


class _OwnUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(HOME):
            module = f"{__package__}.{module.removeprefix(HOME)}"
        return super().find_class(module, name)


def read(file: Path) -> Any:
    """Loads a pickle, once the releases that its `.needs` file lists are known to be installed."""
    listed = file.with_suffix(".needs").read_text().splitlines()
    needs.packages(exactly=dict(line.split("==") for line in listed))
    reader = SimpleNamespace(__name__="pickle", Unpickler=_OwnUnpickler, load=pickle.load)
    return torch.load(file, weights_only=False, pickle_module=reader)


class SavedModel:
    """A module in a file, which is read when it is first needed. `part` names a member of a bag of models."""

    def __init__(self, file: Path, part: str = "") -> None:
        self.file = file
        self.part = part

    @cached_property
    def module(self) -> nn.Module:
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
