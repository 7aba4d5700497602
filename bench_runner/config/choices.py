"""The sections whose keys depend on the plug-in that they name."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, SerializeAsAny, ValidationError, ValidationInfo

from bench_runner.backends.spec import ModeSpec
from bench_runner.benchmarks.spec import BenchmarkSpec
from bench_runner.config.registry import BENCHMARKS, DATA, LAUNCHERS, MODELS, MODES, Registry
from bench_runner.core.errors import UsageError, nearest
from bench_runner.data.spec import DataSpec
from bench_runner.models.spec import ModelSpec
from bench_runner.run.spec import LauncherSpec

STORED = {"stored": True}  # as a validation's context, for results that are only read


class _MissingMode(ModeSpec):
    """Stands for a stored row's mode, if its plug-in is missing or has changed."""

    model_config = ConfigDict(extra="allow")
    takes_compile_mode = True


def _chosen(registry: Registry[Any]) -> BeforeValidator:
    """Returns a validator that reads a section with the spec of the plug-in that it names."""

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
                return _MissingMode.model_validate(section)
            raise

    return BeforeValidator(choose)


def _benchmarks(suite: Any) -> Any:
    """Returns the spec of each benchmark that a suite runs: the built-in ones in their order, then others by name."""
    if not isinstance(suite, dict):
        return suite
    outside_names = sorted(str(name) for name in suite.keys() - BENCHMARKS.builtin.keys())
    specs: dict[str, BenchmarkSpec] = {}
    for name in (*BENCHMARKS.builtin, *outside_names):
        section = suite.get(name)
        if section is None:
            continue
        # A plug-in's validators may expect a dict, so they never see what they have passed.
        if isinstance(section, BenchmarkSpec):
            specs[name] = section
            continue
        try:
            specs[name] = BENCHMARKS.spec(name).model_validate(section)
        except ValidationError as error:
            raise InvalidBenchmark(name, error) from None
    if not specs:
        raise ValueError("The suite holds no benchmark. Use suite=default")
    return specs


def other_runtimes(mode: ModeSpec) -> list[ModeSpec]:
    """Returns the specs of the modes that its routes lead to, apart from itself and eager."""
    names = dict.fromkeys(route.mode for route in mode.routes or () if route.mode not in (mode.mode, "eager"))
    return [MODES.spec(name)(mode=name) for name in names]


def _routes_can_be_measured(mode: ModeSpec, info: ValidationInfo) -> ModeSpec:
    """The memory of a runtime and that of PyTorch are measured in different ways."""
    if info.context == STORED:
        return mode
    if not all(mode.has_own_allocator and other.has_own_allocator for other in other_runtimes(mode)):
        raise ValueError(f"a route leads to eager, to {mode.mode} again, or from one runtime to another")
    return mode


class InvalidBenchmark(ValueError):
    """Carries the errors of one benchmark's section, with their places in the whole config."""

    def __init__(self, name: str, error: ValidationError) -> None:
        self.details = [{**details, "loc": ("suite", name, *details["loc"])} for details in error.errors()]


ChosenModel = Annotated[SerializeAsAny[ModelSpec], _chosen(MODELS)]
ChosenMode = Annotated[SerializeAsAny[ModeSpec], _chosen(MODES), AfterValidator(_routes_can_be_measured)]
ChosenData = Annotated[SerializeAsAny[DataSpec], _chosen(DATA)]
ChosenLauncher = Annotated[SerializeAsAny[LauncherSpec], _chosen(LAUNCHERS)]
Suite = Annotated[dict[str, SerializeAsAny[BenchmarkSpec]], BeforeValidator(_benchmarks)]
