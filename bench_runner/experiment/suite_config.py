"""The `suite` section: the benchmarks to run, each with its own options."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from bench_runner.experiment.section import ChunkSize, Count, NotNegative, Positive, Section


def _loss_scale(value: Any) -> Any:
    if value == "dynamic":
        return value
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError("give dynamic, or a number above zero")
    return float(value)


class BenchmarkOptions(Section):
    batch_size: Count | None = None
    """This benchmark's own batch size. Default: `batch_size`."""
    chunk_size: ChunkSize | None = None
    """This benchmark's own chunk size. Default: `chunk_size`."""


class InferenceOptions(BenchmarkOptions):
    pass


class TrainOptions(BenchmarkOptions):
    optimizer: Annotated[Literal["sgd", "adam", "adamw", "none"], BeforeValidator(lambda name: name or "none")] = "sgd"
    """With `none`, a step is forward and backward only."""
    lr: Positive = 0.001
    """The learning rate."""
    momentum: NotNegative = 0.9
    """SGD's momentum."""
    weight_decay: NotNegative = 0.0
    """The optimizer's weight decay."""
    loss_scale: Annotated[Literal["dynamic"] | float, PlainValidator(_loss_scale)] = "dynamic"
    """For `fp16` and `amp_fp16`: `dynamic`, or a fixed number."""


class Suite(Section):
    """A benchmark runs if its section is present. They run in this order."""

    inference: InferenceOptions | None = None
    train: TrainOptions | None = None

    @property
    def benchmarks(self) -> dict[str, BenchmarkOptions]:
        return {name: options for name, options in self if options is not None}

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.benchmarks:
            raise ValueError("The suite holds no benchmark. Use suite=default")
        return self
