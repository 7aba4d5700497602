"""The `optimize` section: the ways to execute a model."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from bench_runner.config.precision import Precision
from bench_runner.config.section import Section, Text, Whole
from bench_runner.config.spec import Spec
from bench_runner.devices.spec import DeviceKind
from bench_runner.models.spec import ModelSpec


@dataclass(frozen=True)
class Usage:
    """How a mode is about to be used."""

    device: DeviceKind
    is_training: bool
    ranks: int = 1
    precision: Precision = field(default_factory=Precision)
    generates: bool = False  # whether it is to run `generate`, and not single calls of `forward`


class Route(Section):
    """The mode for the calls from one size up to the next route's."""

    from_size: Annotated[Whole, Field(ge=0)]
    mode: Text


class ModeSpec(Spec):
    mode: str
    """How the model is executed."""
    channels_last: bool = False
    """Keeps 4-D weights and inputs in the channels-last layout. It combines with any mode."""
    compile_mode: Literal["reduce-overhead", "max-autotune"] | None = None
    """The mode of `torch.compile`."""
    routes: Annotated[list[Route] | None, AfterValidator(lambda value: value or None)] = None
    """For `replay`: other modes for calls [from a size on](../guides/replay.md#routes), such as
    `[{from_size:4096,mode:eager}]`."""
    by_length: Annotated[bool | None, AfterValidator(lambda value: value or None)] = None
    """For `replay`: splits a padded batch into groups of like length, and computes each without its padding."""

    is_eager: ClassVar[bool] = False  # It calls the module as it is, with inputs of any shape.
    is_compiled: ClassVar[bool] = False  # Each process takes seconds to start, even with a warm cache.
    takes_any_size: ClassVar[bool] = False  # One program can be built for a range of shapes.
    trains: ClassVar[bool] = True
    generates: ClassVar[bool] = False  # Its mode has `build_generation`.
    takes_compile_mode: ClassVar[bool] = False
    first_steps: ClassVar[int] = 1  # the calls in which an error may be the mode's doing
    settling_steps: ClassVar[int] = 1  # the calls before the program has its final form
    artifact_suffix: ClassVar[str | None] = None  # if it builds a file that `save_artifact` can keep
    records_autocast: ClassVar[bool] = False  # What `code` builds has the casts in it.
    has_own_allocator: ClassVar[bool] = False  # Then its memory is measured from outside.
    fuses_int8: ClassVar[bool] = False  # whether Inductor gets the whole graph
    quantizer: ClassVar[str] = "torchao"  # the module that int8 needs
    # The precisions that `tune` tries in a runtime when the user lists none, with the likeliest to win first.
    tuned_on_cpu: ClassVar[tuple[str, ...]] = ()
    tuned_on_gpu: ClassVar[tuple[str, ...]] = ()
    generation_on_cpu: ClassVar[tuple[str, ...]] = ()  # the same for `generate`
    generation_on_gpu: ClassVar[tuple[str, ...]] = ()
    tuning_order: ClassVar[int] = 0  # Among the runtimes, `tune` tries a lower one first.

    def libraries_for(self, precision: Precision) -> tuple[str, ...]:
        """Returns the optional modules that it needs in that precision."""
        if precision.quantize:
            return (*self.libraries, self.quantizer)
        return self.libraries

    def precision_in_torch(self, precision: Precision) -> Precision:
        """Returns what the module and its inputs are cast to, before the mode gets them."""
        return precision

    def int8_reach(self, precision: Precision) -> str:
        """Returns a sentence for a message, on the layers that it can quantize."""
        if not precision.quantize:
            return ""
        return " Here torchao takes only nn.Linear. For convolutions, use precision=int8 in aot or a runtime."

    def refusal(self, usage: Usage) -> str | None:
        """Returns why the row is `unsupported`, if it is."""
        if usage.is_training and not self.trains:
            return f"optimize={self.mode} is for inference only."
        return None

    def why_unsupported(self, usage: Usage) -> str | None:
        """Returns the mode's own refusal, or one that follows from what every spec declares."""
        if usage.generates and not self.generates:
            return (
                f"optimize={self.mode} holds one call of one shape, and generating makes many. "
                "Use default, compile, ctranslate2 or openvino."
            )
        if usage.precision.quantize == "int8_weights" and not usage.generates:
            return "int8_weights is for suite=generate, which waits on reading the weights. Use int8_dynamic."
        return self.refusal(usage)

    def set_up_code(self, precision: Precision, model: type[ModelSpec]) -> list[str]:
        """The lines that go before `code`."""
        return []

    def code(self, usage: Usage) -> list[str] | None:
        """The lines that turn a user's `model` into this mode, given its input `x`. None if there are none to give."""
        return None

    @model_validator(mode="after")
    def _compile_mode_applies(self) -> Self:
        if self.compile_mode and not self.takes_compile_mode:
            raise ValueError("optimize.compile_mode needs optimize=compile")
        return self

    @model_validator(mode="after")
    def _routes_apply(self) -> Self:
        if not self.routes:
            return self
        sizes = [route.from_size for route in self.routes]
        if sizes != sorted(set(sizes)):
            raise ValueError("give optimize.routes in the order of their from_size, each size once")
        if self.is_eager:
            raise ValueError("optimize.routes needs another mode than eager. Name that one, and route sizes to eager")
        return self


class EagerSpec(ModeSpec):
    implementation = "bench_runner.backends.mode:Mode"
    is_eager = True
    takes_any_size = True
    generates = True
    mode: str = "eager"

    def code(self, usage: Usage) -> list[str]:
        return []
