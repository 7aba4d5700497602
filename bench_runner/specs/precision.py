"""The `precision` section."""

from typing import Literal, Self

from pydantic import model_validator

from bench_runner.specs.section import Section


class Precision(Section):
    weights: Literal["fp32", "fp16", "bf16"] = "fp32"
    """The type of the weights and the inputs."""
    autocast: Literal["fp16", "bf16"] | None = None
    """The type that `torch.autocast` computes in."""
    tf32: bool | None = None
    """Allows TF32 everywhere or nowhere. Null leaves PyTorch's own settings."""

    @model_validator(mode="after")
    def _autocast_needs_fp32_weights(self) -> Self:
        if self.autocast and self.weights != "fp32":
            raise ValueError("precision.autocast needs precision.weights=fp32")
        return self

    @property
    def computes_in(self) -> str:
        return self.autocast or self.weights
