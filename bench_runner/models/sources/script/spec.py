"""The keys of `model=script`."""

from typing import Annotated, Literal

from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import Text
from bench_runner.models.spec import ModelSpec


class ScriptModel(ModelSpec):
    implementation = "bench_runner.models.sources.script.build:build"
    planning = "bench_runner.models.sources.script.planning"
    recording: Annotated[Text, Role.FILE | Role.RUNS_CODE]
    """The file in the store that holds a module's calls. [A command after `--`](../guides/scripts.md) sets it."""
    autocast: Annotated[Literal["fp16", "bf16"] | None, Role.UNHASHED | Role.FILLED_IN, DerivedFrom("recording")] = None

    @property
    def makes_own_input(self) -> bool:
        return True

    @property
    def has_real_example(self) -> bool:
        return True
