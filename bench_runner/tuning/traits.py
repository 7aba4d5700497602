"""Describes the experiments of a plan as the candidates of a search."""

from bench_runner.backends.spec import ModeSpec
from bench_runner.config.baseline import variant_of
from bench_runner.config.config import Config
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.variants import as_typed
from bench_runner.tuning.candidates import Candidate, Cost, Traits
from bench_runner.tuning.plan import SearchPlan

_LEAST_ERROR = {"int8": 3e-3, "bf16": 5e-4}  # that these types give


def candidates_of(plan: SearchPlan) -> list[Candidate]:
    allowed_error = _allowed_error(plan.config)
    candidates = []
    for index, experiment in enumerate(plan.experiments):
        config = experiment.config
        traits = Traits(
            precision=precision_label(experiment.plain),
            optimize=optimize_label(experiment.plain),
            variant=as_typed(variant_of(config, plan.benchmark)),
            cost=_cost_of(config.optimize),
            is_optional=not plan.is_listed and config.setting != plan.config.setting,
            computes_in=config.precision.computes_in,
            is_too_coarse=allowed_error < _LEAST_ERROR.get(config.precision.computes_in, 0),
            mode=config.optimize.mode,
            takes_any_size=config.optimize.takes_any_size,
        )
        name = f"{config.setting.label(with_keys=False)} {traits.variant}".strip()
        candidates.append(Candidate(index, name, traits))
    return candidates


def _cost_of(mode: ModeSpec) -> Cost:
    if mode.is_eager:
        return Cost.NONE
    if mode.is_compiled and not mode.has_own_allocator:
        return Cost.COMPILE
    return Cost.EXPORT


def _allowed_error(config: Config) -> float:
    """Returns the relative error that the typed limits allow, or 1 if there are none."""
    allowed_error = config.verify.tolerance or 1.0
    if config.verify.min_snr_db:
        return min(allowed_error, 10 ** (-config.verify.min_snr_db / 20))
    return allowed_error
