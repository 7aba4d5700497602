"""The `suite` section: the benchmarks to run, each with its own options."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from bench_runner.experiment.section import ChunkSize, Count, NotNegative, Positive, Section, Text, Whole

OptimizerName = Literal["sgd", "adam", "adamw", "radam", "rmsprop", "none"]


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
    aspect: Count | None = None
    """For images, makes a chunk size of one number h mean h by `aspect` times h."""
    threads: Count | None = None
    """This benchmark's own number of threads. Default: `threads`."""
    cpu_only: Annotated[bool | None, AfterValidator(lambda value: value or None)] = None
    """Runs this benchmark on the CPU, whatever `device` says."""


class InferenceOptions(BenchmarkOptions):
    pass


class TrainOptions(BenchmarkOptions):
    optimizer: Annotated[OptimizerName, BeforeValidator(lambda name: name or "none")] = "sgd"
    """With `none`, a step is forward and backward only."""
    lr: Positive = 0.001
    """The learning rate."""
    momentum: NotNegative = 0.9
    """The momentum of SGD and RMSprop."""
    weight_decay: NotNegative = 0.0
    """The optimizer's weight decay."""
    loss_scale: Annotated[Literal["dynamic"] | float, PlainValidator(_loss_scale)] = "dynamic"
    """For `fp16` and `amp_fp16`: `dynamic`, or a fixed number."""


class TrackOptions(BenchmarkOptions):
    file: Text | None = None
    """An audio file to separate. Default: noise."""
    length: ChunkSize | None = None
    """The track's length, in seconds (`40s`) or samples. Default: the whole file, or 40 s of noise."""
    overlap: Annotated[NotNegative, Field(lt=1)] = 0.25
    """The share of a chunk that overlaps the next."""
    shifts: Annotated[Whole, Field(ge=0)] = 1
    """Passes over the track to average, each shifted at random by up to 0.5 s. 0 is one pass with no shift."""
    split: bool = True
    """False gives the model the whole track at once."""
    full_chunks: bool | None = None
    """Pads the last chunk and batch to full size. Null: only if the model or the mode needs fixed shapes."""
    time_limit_s: Positive | None = None
    """Records whether the track takes less than this, and by what margin."""


class Suite(Section):
    """A benchmark runs if its section is present. They run in this order."""

    inference: InferenceOptions | None = None
    train: TrainOptions | None = None
    track: TrackOptions | None = None

    @property
    def benchmarks(self) -> dict[str, BenchmarkOptions]:
        return {name: options for name, options in self if options is not None}

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.benchmarks:
            raise ValueError("The suite holds no benchmark. Use suite=default")
        return self
