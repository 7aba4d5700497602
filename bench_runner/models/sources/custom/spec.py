"""The keys of `model=custom`."""

from pathlib import PurePath
from typing import Annotated, Self

from pydantic import model_validator

from bench_runner.config.roles import Role
from bench_runner.config.section import Text
from bench_runner.core.targets import is_saved_file
from bench_runner.models.spec import Arguments, TargetOrFile, UsersModel


class CustomModel(UsersModel):
    implementation = "bench_runner.models.sources.custom.build:build"
    planning = "bench_runner.models.sources.custom.planning"
    target: Annotated[TargetOrFile | None, Role.TARGET | Role.CONTENT | Role.RUNS_CODE] = None
    """The function or class that returns the `nn.Module`: `file.py:name`, `package.module:name` or
    `package.module.name`. Or a TorchScript file, or an exported `.pt2` program."""
    pickle: Annotated[Text | None, Role.FILE | Role.RUNS_CODE] = None
    """In its place, the file that [`benchmark()`](../guides/python.md) saved a module in."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Its arguments, such as `+model.kwargs.width=32`."""

    @property
    def makes_own_input(self) -> bool:
        return self.has_real_example

    @property
    def trusts_example(self) -> bool:
        """Also true for an example that `benchmark()` has saved beside the module, which is a pickle too."""
        is_beside = self.pickle and self.example and PurePath(self.pickle).parent == PurePath(self.example).parent
        return self.trust_checkpoint or bool(is_beside)

    @property
    def saved_example(self) -> str | None:
        """`target` for an exported program, which holds the example that it was exported on."""
        is_exported = self.target and is_saved_file(self.target) and self.target.lower().endswith(".pt2")
        if is_exported and not (self.example or self.input):
            return "target"
        return super().saved_example

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.target is None) == (self.pickle is None):
            raise ValueError("Give model.target, such as net.py:build")
        if self.kwargs and self.target and is_saved_file(self.target):
            raise ValueError("A saved model takes no model.kwargs")
        return self
