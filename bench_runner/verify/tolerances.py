"""How far a setting's results may lie from eager fp32's, by the type that it computes in."""

from typing import get_args

from bench_runner.config.config import Config
from bench_runner.protocol import FindingKind
from bench_runner.verify.checks.limits import INT8_TOLERANCE

# The relative error that is allowed. The manual's page on verification has the evidence.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2, "int8": INT8_TOLERANCE}
ALL_KINDS: tuple[FindingKind, ...] = get_args(FindingKind)


def compute_type(config: Config, has_tf32: bool) -> str:
    """Returns the key of `TOLERANCES` that the config computes in, on a device with or without TF32."""
    return config.precision.compute_type(has_tf32)


def tolerance_of(config: Config, has_tf32: bool) -> float:
    """Returns the user's tolerance, or else that of the config's type."""
    return config.verify.tolerance or TOLERANCES[compute_type(config, has_tf32)]


def widened_kinds(config: Config, benchmark: str) -> list[FindingKind]:
    """Returns the kinds of findings whose tolerance grows with the model's sensitivity to rounding.

    Through ReLUs and batch statistics, rounding can move a right gradient a thousand times more than an output.
    """
    if config.verify.tolerance:
        return ["layer", "update", "awkward", "call"]
    if config.suite[benchmark].is_training:
        return [kind for kind in ALL_KINDS if kind != "loss"]
    return ["labels", "awkward", "call"]
