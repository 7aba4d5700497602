"""The keys of the demucs package's models."""

from typing import Annotated, Literal

from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import Text
from bench_runner.models.spec import Arguments, ModelSpec

Architecture = Literal["htdemucs", "hdemucs", "demucs"]


class DemucsModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.separation.demucs.build:build"
    planning = "bench_runner.separation.demucs.planning"
    may_use_istft = True
    architecture: Architecture | None = None
    """The class to build, unless a pretrained name or a `.th` package gives it."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Arguments of that class, such as `+model.kwargs.channels=32`."""
    name: Annotated[Text | None, Role.PINNED] = None
    """A pretrained model, such as `htdemucs_ft` or `955717e8`."""
    revision: Annotated[Text | None, Role.TEXT, DerivedFrom("name", "pretrained")] = None
    """Its revision on Hugging Face. Default: the latest, which is then pinned."""

    needs = ("demucs.htdemucs",)
