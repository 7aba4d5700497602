"""Tells whether a setting that the user has not asked for is worth its probe."""

from collections.abc import Sequence

from bench_runner.core.row import Row
from bench_runner.devices.processor import computes_in_bf16
from bench_runner.status import Status
from bench_runner.store.settings import is_untrained, ran_on
from bench_runner.tuning.advice import first_input_shape
from bench_runner.tuning.candidates import Baseline, Candidate, Cost, Skip
from bench_runner.tuning.routes import has_many_sizes

CLEAR_LOSS = 0.8  # of the best candidate's throughput
# The most that compiling gains over eager PyTorch.
_MOST_FROM_COMPILING_ON_A_CPU = 2.0
_MOST_FROM_COMPILING_ON_A_GPU = 5.0
_MOST_FROM_INT8 = 5.0  # over the same runtime's fp32
_CONVOLUTIONAL = 0.15  # of the parameters
_DOES_NOT_RUN = (Status.UNSUPPORTED, Status.ERROR, Status.CRASHED)


def is_convolutional(row: Row) -> bool:
    """Whether convolutions do much of the model's work. They do more for each weight than matrix products."""
    return (row.get("convolution_share") or 0) >= _CONVOLUTIONAL


def why_unsuitable(candidate: Candidate, users_type: str, baseline: Baseline) -> Skip | None:
    """Returns why the candidate's mode or type is of no use with this machine, model or limit on quality.

    `users_type` is what the user's own setting computes in. That type is tried wherever it can be judged.
    """
    traits = candidate.traits
    if not traits.is_optional:
        return None
    if not traits.takes_any_size and has_many_sizes(baseline):
        return Skip.ONE_SIZE_ONLY
    has_no_images = baseline.row.get("convolution_share") == 0 and len(first_input_shape(baseline.row)) < 4
    if traits.optimize == "channels_last" and has_no_images:
        return Skip.NO_IMAGES
    if traits.computes_in != users_type:
        if traits.computes_in == "bf16" and not ran_on(baseline.row).is_accelerator and not computes_in_bf16():
            return Skip.NO_BF16
        if traits.is_too_coarse:
            return Skip.TOO_COARSE
    if traits.computes_in == "int8" and is_untrained(baseline.row):
        return Skip.UNTRAINED
    return None


def why_hopeless(candidate: Candidate, candidates: Sequence[Candidate], on_accelerator: bool) -> Skip | None:
    """Returns why the cheaper settings that have run show that the candidate cannot win."""
    traits = candidate.traits
    if not traits.is_optional:
        return None
    best_gain = max((other.gain for other in candidates if other.best), default=0)  # of those within the limits
    tried = [other for other in candidates if other.probes and other.tweaks == candidate.tweaks]

    def tried_with(precision: str, optimize: str) -> list[Candidate]:
        return [other for other in tried if (other.traits.precision, other.traits.optimize) == (precision, optimize)]

    def same_variant_with(precision: str, optimize: str) -> Candidate | None:
        return next(
            (other for other in tried_with(precision, optimize) if other.traits.variant == traits.variant), None
        )

    in_eager_fp32 = same_variant_with("fp32", "default")
    if in_eager_fp32 and in_eager_fp32.gain < CLEAR_LOSS * max(other.gain for other in tried_with("fp32", "default")):
        return Skip.VARIANT_LOST

    in_fp32 = same_variant_with("fp32", traits.optimize)
    if in_fp32 and traits.optimize != "default":
        if all(row["status"] in _DOES_NOT_RUN for row in in_fp32.probes.values()):
            return Skip.MODE_FAILED
        if 0 < in_fp32.gain * _MOST_FROM_INT8 < best_gain:
            return Skip.MODE_BEHIND

    in_eager = same_variant_with(traits.precision, "default")
    if in_eager and in_eager_fp32 and traits.cost != Cost.EXPORT and in_eager.gain < CLEAR_LOSS * in_eager_fp32.gain:
        return Skip.PRECISION_LOST

    if traits.cost == Cost.COMPILE or traits.optimize == "jit":
        return _why_not_compile(candidate, tried, best_gain, on_accelerator)
    return None


def _why_not_compile(
    candidate: Candidate, tried: Sequence[Candidate], best_gain: float, on_accelerator: bool
) -> Skip | None:
    precision_and_variant = (candidate.traits.precision, candidate.traits.variant)
    in_other_modes = [
        other for other in tried if (other.traits.precision, other.traits.variant) == precision_and_variant
    ]
    compiled_gains = [other.gain for other in in_other_modes if other.traits.cost == Cost.COMPILE and other.gain]
    if compiled_gains and max(compiled_gains) < CLEAR_LOSS * best_gain:
        return Skip.COMPILE_LOST
    eager_gains = [other.gain for other in in_other_modes if other.traits.cost == Cost.NONE]
    most_from_compiling = _MOST_FROM_COMPILING_ON_A_GPU if on_accelerator else _MOST_FROM_COMPILING_ON_A_CPU
    if eager_gains and max(eager_gains) * most_from_compiling < best_gain:
        return Skip.TOO_FAR_TO_COMPILE
    return None
