"""The `precision` section."""

from typing import Literal, Self

from pydantic import model_validator

from bench_runner.config.section import Section, Text

Autocast = Literal["fp16", "bf16"]


class Precision(Section):
    """The number types that a model is stored and computed in."""

    weights: Literal["fp32", "fp16", "bf16"] = "fp32"
    """The type of the weights and the inputs."""
    autocast: Autocast | None = None
    """The type that `torch.autocast` computes in."""
    tf32: bool | None = None
    """Allows TF32 everywhere or nowhere. Null leaves PyTorch's own settings."""
    quantize: Literal["int8", "int8_dynamic", "int8_weights"] | None = None
    """Computes in int8. `int8` calibrates the activations' scales, and `int8_dynamic` finds them as it runs.
    `int8_weights`, for `generate`, only stores the weights so."""
    float_layers: list[Text] | None = None
    """With int8, the layers that stay in float; `[]` is none. Default: the fewest that meet the tolerance."""

    def compute_type(self, has_tf32: bool) -> str:
        """Returns `computes_in`, or `tf32` where that stands in for fp32 on a device that has it."""
        if self.computes_in == "fp32" and has_tf32 and self.tf32 is not False:
            return "tf32"
        return self.computes_in

    @model_validator(mode="after")
    def _autocast_needs_fp32_weights(self) -> Self:
        if self.autocast and self.weights != "fp32":
            raise ValueError("precision.autocast needs precision.weights=fp32")
        if self.quantize and (self.autocast or self.weights != "fp32"):
            raise ValueError("precision.quantize needs precision.weights=fp32 and no autocast")
        return self

    @model_validator(mode="after")
    def _float_layers_need_int8(self) -> Self:
        if self.float_layers is not None and not self.quantize:
            raise ValueError("precision.float_layers needs precision=int8 or int8_dynamic")
        return self

    @property
    def computes_in(self) -> str:
        """The type that most of the model's work is done in."""
        if self.quantize:
            return "int8"
        return self.autocast or self.weights
