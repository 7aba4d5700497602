"""The `suite` section: the benchmarks to run, each with its own options."""

import sys
import warnings
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from bench_runner.experiment.section import ChunkSize, Count, NotNegative, Positive, Section, Text, Threads, Whole

OptimizerName = Literal["sgd", "adam", "adamw", "radam", "rmsprop", "none"]


def _loss_scale(value: Any) -> Any:
    if value == "dynamic":
        return value
    if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
        raise ValueError("give dynamic, or a number above zero")
    return float(value)


class BenchmarkOptions(Section):
    batch_size: Count | None = None
    """This benchmark's own batch size. Default: `batch_size`."""
    chunk_size: ChunkSize | None = None
    """This benchmark's own chunk size. Default: `chunk_size`."""
    aspect: Count | None = None
    """For images, makes a chunk size of one number h mean h by `aspect` times h."""
    threads: Threads | None = None
    """This benchmark's own number of threads. Default: `threads`."""
    cpu_only: Annotated[bool | None, AfterValidator(lambda value: value or None)] = None
    """Runs this benchmark on the CPU, whatever `device` says."""

    runs_model: ClassVar[bool] = True
    is_compared: ClassVar[bool] = True  # with the baseline, and with eager fp32's output
    is_one_pass: ClassVar[bool] = False  # over the data, scoring it, in place of repeating one step
    uses_ranks: ClassVar[bool] = False
    shares_batch: ClassVar[bool] = False  # among its ranks


class InferenceOptions(BenchmarkOptions):
    pass


class TrainOptions(BenchmarkOptions):
    uses_ranks = shares_batch = True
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
    find_unused_parameters: bool = False
    """As in DistributedDataParallel, for a model that leaves some weights out of a step."""


class LoaderOptions(BenchmarkOptions):
    runs_model = is_compared = False
    only_with_data: bool | None = None
    """Leaves this benchmark out of the suite if the data is synthetic."""


class PipelineOptions(TrainOptions):
    only_with_data: bool | None = None
    """Leaves this benchmark out of the suite if the data is synthetic."""
    epochs: Count | None = None
    """Also trains for this many epochs, and measures their time. Default: the epoch's time is projected."""
    repeat: Count = 1
    """Passes over the data in one epoch."""
    max_steps: Count | None = None
    """The most steps in an epoch, and the most that a process times."""
    augment: bool = True
    """For stems: shift, channel and sign flips, scale and remix."""
    clip_grad: Positive | None = None
    """The largest gradient norm."""
    diffq: NotNegative | None = None
    """Trains with DiffQ, and adds this times the model's size in MiB to the loss. Demucs uses 1e-4."""
    diffq_min_size: NotNegative = 0.2
    """Weights of fewer MiB are not quantized."""
    diffq_group_size: Count = 8
    """The weights that share a number of bits."""

    @model_validator(mode="after")
    def _diffq_is_trained(self) -> Self:
        if self.diffq is not None and self.optimizer == "none":
            raise ValueError("suite.pipeline.diffq needs an optimizer")
        return self


class SeparationOptions(BenchmarkOptions):
    overlap: Annotated[NotNegative, Field(lt=1)] = 0.25
    """The share of a chunk that overlaps the next."""
    shifts: Annotated[Whole, Field(ge=0)] = 1
    """Passes over the track to average, each shifted at random by up to 0.5 s. 0 is one pass with no shift."""
    split: bool = True
    """False gives the model the whole track at once."""
    full_chunks: bool | None = None
    """Pads the last chunk and batch to full size. Null: only if the model or the mode needs fixed shapes."""


class ValidateOptions(SeparationOptions):
    uses_ranks, is_compared, is_one_pass = True, False, True
    max_length: Count = 15_000_000
    """A longer track is cut to this many samples, and the row says so."""


class TrackOptions(SeparationOptions):
    file: Text | None = None
    """An audio file to separate. Default: noise."""
    length: ChunkSize | None = None
    """The track's length, in seconds (`40s`) or samples. Default: the whole file, or 40 s of noise."""
    time_limit_s: Positive | None = None
    """Records whether the track takes less than this, and by what margin."""


# pydantic's models still have a deprecated method of this name.
warnings.filterwarnings("ignore", 'Field name "validate" in "Suite" shadows')


class Suite(Section):
    """A benchmark runs if its section is present. They run in this order."""

    inference: InferenceOptions | None = None
    train: TrainOptions | None = None
    track: TrackOptions | None = None
    loader: LoaderOptions | None = None
    collate: LoaderOptions | None = None
    pipeline: PipelineOptions | None = None
    validate: ValidateOptions | None = None  # type: ignore[assignment]

    @property
    def benchmarks(self) -> dict[str, BenchmarkOptions]:
        return {name: options for name, options in self if options is not None}

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.benchmarks:
            raise ValueError("The suite holds no benchmark. Use suite=default")
        return self
