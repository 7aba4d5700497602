"""The keys of `model=hydra`."""

from typing import Annotated

from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import Text
from bench_runner.models.spec import Arguments, UsersModel


class HydraModel(UsersModel):
    implementation = "bench_runner.models.sources.hydra.build:build"
    planning = "bench_runner.models.sources.hydra.planning"
    needs = ("hydra.utils",)
    config: Annotated[Text, Role.UNHASHED | Role.PATH]
    """A YAML file of your own project: the model's, or the main one."""
    key: Annotated[Text | None, Role.UNHASHED | Role.TEXT] = None
    """Where in it the `_target_` is. Default: at the top, or under `model`."""
    overrides: Annotated[list[str], Role.UNHASHED] = []
    """Overrides of your project's config, such as `'["experiment=large"]'`."""
    kwargs: Annotated[Arguments, Role.UNHASHED | Role.FREE_FORM] = {}
    """Changes to the model's keys, such as `+model.kwargs.net.width=32`."""
    contents: Annotated[
        Arguments | None, Role.FREE_FORM | Role.RUNS_CODE, DerivedFrom("config", "key", "overrides", "kwargs")
    ] = None
