"""The keys of `model=msst`."""

from typing import Annotated

from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import Text
from bench_runner.models.spec import Arguments, ModelSpec


class MsstModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.separation.msst.build:build"
    planning = "bench_runner.separation.msst.planning"
    may_use_istft = True
    type: Text
    """MSST's `model_type`, such as `bs_roformer`."""
    config: Annotated[Text, Role.UNHASHED | Role.PATH]
    """Its YAML file."""
    root: Annotated[Text | None, Role.UNHASHED | Role.PATH | Role.RUNS_CODE] = None
    """A checkout of MSST or of a fork. Default: the msst package."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Changes to the file's model arguments, such as `+model.kwargs.depth=2`."""
    contents: Annotated[Arguments | None, Role.FREE_FORM, DerivedFrom("config")] = None

    @property
    def libraries(self) -> tuple[str, ...]:
        """The msst package, unless a checkout has the code."""
        if self.root:
            return ()
        return ("msst.utils.settings",)
