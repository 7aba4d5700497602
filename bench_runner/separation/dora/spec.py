"""The keys of `model=dora`."""

from pathlib import Path
from typing import Annotated

from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import Positive, Text
from bench_runner.models.spec import Arguments, ModelSpec
from bench_runner.separation.demucs.spec import Architecture


class DoraModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.separation.dora.build:build"
    planning = "bench_runner.separation.dora.planning"
    may_use_istft = True
    root: Annotated[Text, Role.UNHASHED | Role.PATH | Role.RUNS_CODE]
    """The Demucs checkout, with its `conf/` and `outputs/xps/`."""
    sig: Annotated[Text, Role.UNHASHED | Role.TEXT]
    """The experiment's Dora signature."""
    overrides: Annotated[list[str], Role.UNHASHED] = []
    """Further overrides of the checkout's config, such as `'["hdemucs.channels=32"]'`."""
    architecture: Architecture | None = None
    arguments: Annotated[Arguments | None, Role.FREE_FORM, DerivedFrom("sig", "overrides")] = None
    training_length_s: Annotated[Positive | None, Role.FILLED_IN] = None
    dora_signature: Annotated[Text | None, Role.UNHASHED | Role.FILLED_IN] = None

    @property
    def libraries(self) -> tuple[str, ...]:
        """The demucs package, unless the checkout has its own code."""
        if Path(self.root, "demucs", "__init__.py").exists():
            return ()
        return ("demucs.htdemucs",)
