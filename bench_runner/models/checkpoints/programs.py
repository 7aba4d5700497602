"""Loads a model that is a file: TorchScript, an exported program, or a whole pickled module."""

import os
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import nn

from bench_runner.config.checkpoint_file import ONLY_WEIGHTS, program_kind
from bench_runner.models.checkpoints.safe_pickle import read_file
from bench_runner.status import Unsupported


class ExportedModule(nn.Module):
    """A program of torch.export, as a module that takes `eval()`."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program = program.module()

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise Unsupported("An exported program has no training mode. To train it, give its class as model.target.")
        self.training = False
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.program(*args, **kwargs)


def load_exported(path: Path, is_trusted: bool) -> torch.export.ExportedProgram:
    """Loads a `.pt2` file. Left to itself, torch.export.load would unpickle anything that the archive holds."""
    environment = {} if is_trusted else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    try:
        with patch.dict(os.environ, environment):
            return torch.export.load(path)
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        problem = f"{path} does not load as a program of torch.export.save in torch {torch.__version__}."
        if not is_trusted:
            problem += " If it holds pickled objects and you trust it, add model.trust_checkpoint=true."
        raise ValueError(problem) from error


def load_saved(path: Path, is_trusted: bool) -> nn.Module:
    """Loads a TorchScript file, or a pickled module."""
    is_scripted = program_kind(path) == "scripted"
    module = torch.jit.load(path, "cpu") if is_scripted else read_file(path, is_trusted)
    if not isinstance(module, nn.Module):
        raise ValueError(f"{path} {ONLY_WEIGHTS}")
    if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
        vars(module)["training"] = False  # Freezing has removed it.
    return module
