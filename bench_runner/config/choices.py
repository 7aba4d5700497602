"""The sections whose keys depend on the plug-in that they name."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, SerializeAsAny, ValidationError, ValidationInfo

from bench_runner.backends.spec import ModeSpec
from bench_runner.benchmarks.spec import BenchmarkSpec
from bench_runner.config.registry import BENCHMARKS, DATA, LAUNCHERS, MODELS, MODES, Registry
from bench_runner.core.errors import UsageError, nearest
from bench_runner.data.spec import DataSpec
from bench_runner.models.spec import ModelSpec
from bench_runner.run.spec import LauncherSpec

STORED = {"stored": True}  # as a validation's context, for results that are only read


class _GoneMode(ModeSpec):
    """Stands for a stored row's mode, if its plug-in is missing or has changed."""

    model_config = ConfigDict(extra="allow")
    takes_compile_mode = True


def _chosen(registry: Registry[Any]) -> BeforeValidator:
    def choose(section: Any, info: ValidationInfo) -> Any:
        if not isinstance(section, dict):
            return section
        if registry.tag not in section:
            hint = nearest("", registry.names())
            raise UsageError(f"{registry.section}.{registry.tag} is missing from its YAML file. {hint}")
        try:
            return registry.spec(str(section[registry.tag])).model_validate(section)
        except (UsageError, ValidationError):
            if info.context == STORED and registry is MODES:
                return _GoneMode.model_validate(section)
            raise

    return BeforeValidator(choose)


def _benchmarks(suite: Any) -> Any:
    """Those whose section is present: ours in their usual order, and then the others by name."""
    if not isinstance(suite, dict):
        return suite
    order = [*BENCHMARKS.own, *sorted(map(str, suite.keys() - BENCHMARKS.own.keys()))]
    chosen: dict[str, BenchmarkSpec] = {}
    for name in (name for name in order if suite.get(name) is not None):
        try:
            own = suite[name]  # A plug-in's validators may expect a dict, so they never see what they have passed.
            chosen[name] = own if isinstance(own, BenchmarkSpec) else BENCHMARKS.spec(name).model_validate(own)
        except ValidationError as error:
            raise WithinBenchmark(name, error) from None
    if not chosen:
        raise ValueError("The suite holds no benchmark. Use suite=default")
    return chosen


class WithinBenchmark(ValueError):
    def __init__(self, name: str, error: ValidationError) -> None:
        self.details = [{**one, "loc": ("suite", name, *one["loc"])} for one in error.errors()]


ChosenModel = Annotated[SerializeAsAny[ModelSpec], _chosen(MODELS)]
ChosenMode = Annotated[SerializeAsAny[ModeSpec], _chosen(MODES)]
ChosenData = Annotated[SerializeAsAny[DataSpec], _chosen(DATA)]
ChosenLauncher = Annotated[SerializeAsAny[LauncherSpec], _chosen(LAUNCHERS)]
Suite = Annotated[dict[str, SerializeAsAny[BenchmarkSpec]], BeforeValidator(_benchmarks)]
