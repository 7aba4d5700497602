"""The `suite` section: the benchmarks to run, each with its own options."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from bench_runner.backends.spec import ModeSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.roles import Role
from bench_runner.config.section import ChunkSize, Count, NotNegative, Positive, Text, Threads, Whole
from bench_runner.config.spec import Spec
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.targets import with_colon
from bench_runner.models.spec import Arguments, ModelSpec, check_target

MOST_SHIFT_S = 0.5
# A training step's own settings. Each is null where it is off, as it is in the baseline.
STEP_SETTINGS = ("accumulate", "checkpointing", "fused")
FUSABLE = ("sgd", "adam", "adamw")
OptimizerName = Literal["sgd", "adam", "adamw", "radam", "rmsprop", "none"]


def _optimizer(value: Any) -> Any:
    value = value or "none"
    if value in get_args(OptimizerName):
        return value
    if ":" not in with_colon(str(value)):
        raise ValueError(
            f"give a name, or a class such as torch.optim.Adagrad. {nearest(str(value), get_args(OptimizerName))}"
        )
    return check_target(str(value))


def _share(value: Any) -> Any:
    if value is not None and (type(value) not in (bool, int, float) or not 0 <= value <= 1):
        raise ValueError("give a share from 0 to 1, or true for all")
    if value:
        return float(value)
    return None


def _loss_scale(value: Any) -> Any:
    if value == "dynamic":
        return value
    if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
        raise ValueError("give dynamic, or a number above zero")
    return float(value)


class BenchmarkSpec(Spec):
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
    is_training: ClassVar[bool] = False  # It takes the model in training mode, with gradients.
    reads_data: ClassVar[bool] = False  # the `data` section's
    needs_real_data: ClassVar[bool] = False
    pairs: ClassVar[bool] = True  # with the baseline, for a speed-up
    verifies: ClassVar[bool] = True  # against eager fp32
    is_one_pass: ClassVar[bool] = False  # over the data, scoring it, in place of repeating one step
    is_whole_job: ClassVar[bool] = False  # A step calls the model many times, and may take minutes.
    replays_calls: ClassVar[bool] = False  # A step is one pass over real calls, each at its own size.
    generates: ClassVar[bool] = False  # It calls the model's `generate`.
    is_tunable: ClassVar[bool] = False  # whether `tune` can search its sizes
    uses_ranks: ClassVar[bool] = False
    shares_batch: ClassVar[bool] = False  # among its ranks

    @property
    def most_steps(self) -> int | None:
        """The most steps that one process may time."""
        return None

    @property
    def has_real_input(self) -> bool:
        return False

    def check(self, model: ModelSpec) -> None:
        """Raises UsageError if it cannot apply."""

    def defaults_for(self, model: ModelSpec) -> dict[str, Any]:
        """Returns values for keys that neither the user nor the model's source has set. The signature takes them."""
        return {}

    def as_reference_for(self, mode: ModeSpec) -> Self:
        """Returns its options for the eager fp32 that this mode is checked against."""
        return self

    def columns_for(self, time_s: float) -> Figures:
        """Returns the columns that follow from a step's time."""
        return {}

    @classmethod
    def times_data(cls) -> bool:
        """Returns whether loading `data` is part of its time. A pass that scores leaves the reading out."""
        return cls.reads_data and not cls.is_one_pass

    @classmethod
    def check_declaration(cls) -> None:
        super().check_declaration()
        if cls.is_one_pass and (cls.pairs or cls.verifies):
            raise ValueError("a benchmark that is one pass can neither pair nor verify")


class InferenceSpec(BenchmarkSpec):
    implementation = "bench_runner.benchmarks.inference:Inference"
    is_tunable = True


class CallsSpec(BenchmarkSpec):
    """A benchmark that can take real calls."""

    is_tunable = True
    digest: Annotated[Text | None, Role.FILLED_IN] = None  # of the calls that the user's code or a data set gives

    @staticmethod
    def digest_for(digest: str, batch_sizes: Sequence[int] | None) -> str:
        """Returns the value of `digest`. It names the batch sizes that the code was asked for, if they matter."""
        return f"{digest}@{','.join(map(str, batch_sizes or ()))}"

    def planned_digest(self, batch_sizes: Sequence[int]) -> str | None:
        """Returns the digest of what the user's code gave in planning, if that was for these batch sizes."""
        digest, _, _ = (self.digest or "").partition("@")
        if self.digest in (self.digest_for(digest, batch_sizes), self.digest_for(digest, None)):
            return digest
        return None

    @property
    def request_sizes(self) -> list[int] | None:
        """The sizes of the requests in turn, if they are not all `batch_size`."""
        return None


class ReplaySpec(CallsSpec):
    implementation = "bench_runner.benchmarks.replay:Replay"
    replays_calls = True
    batch_sizes: Annotated[list[Count], Field(min_length=1)] | None = None
    """The sizes of the requests, in turn. Default: `batch_size` if it is typed, and else 1."""

    @property
    def request_sizes(self) -> list[int] | None:
        return self.batch_sizes


def _null_if_fixed(decoding: str | None) -> str | None:
    return None if decoding == "fixed" else decoding


class GenerateSpec(CallsSpec):
    implementation = "bench_runner.benchmarks.generation.build:build"
    generates = True
    decoding: Annotated[Literal["auto", "free", "fixed"] | None, AfterValidator(_null_if_fixed)] = None
    """`free` decodes real input to the model's own stop. `fixed` makes exactly `new_tokens` greedily, from a prompt
    of `chunk_size`. `suite=generate` sets `auto`, which is `free` if there is real input."""
    new_tokens: Annotated[Count, Field(ge=2)] | None = None
    """The tokens to generate for each item, or in free decoding the most. Default: 32, and in free decoding the
    model's own limit, or else 64."""
    kwargs: Annotated[Arguments | None, AfterValidator(lambda value: value or None), Role.FREE_FORM] = None
    """Further arguments of `generate`, such as `+suite.generate.kwargs.num_beams=5`."""
    cache: Literal["dynamic", "static", "none"] = "dynamic"
    """PyTorch's cache of keys and values. A `static` one has its full size from the start. In free decoding,
    `compile` uses that by itself."""

    @property
    def replays_calls(self) -> bool:  # type: ignore[override]
        return self.decoding == "free"

    @property
    def libraries(self) -> tuple[str, ...]:
        if self.replays_calls:
            return ("jiwer",)
        return ()

    def check(self, model: ModelSpec) -> None:
        if model.task_name not in ("tokens", "generic"):
            raise UsageError(f"The generate benchmark needs a model that writes text, which {model.shown_name} is not.")


class TrainSpec(BenchmarkSpec):
    implementation = "bench_runner.benchmarks.train:Train"
    is_training = True
    is_tunable = True
    uses_ranks = True
    shares_batch = True
    optimizer: Annotated[str, BeforeValidator(_optimizer), Role.TARGET] = "sgd"
    """`sgd`, `adam`, `adamw`, `radam`, `rmsprop`, or any other by its class, such as `torch.optim.Adagrad` or
    `file.py:Lion`. With `none`, a step is forward and backward only."""
    optimizer_kwargs: Annotated[Arguments | None, AfterValidator(lambda value: value or None), Role.FREE_FORM] = None
    """Its further arguments, such as `+suite.train.optimizer_kwargs.eps=1e-6`."""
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
    accumulate: Annotated[Count | None, AfterValidator(lambda count: None if count == 1 else count)] = None
    """Takes the batch as this many micro-batches, and adds up their gradients. `batch_size` stays the whole batch."""
    checkpointing: Annotated[float | None, PlainValidator(_share)] = None
    """The share of the repeated blocks, from 0 to 1, that run again in the backward pass and keep no activations."""
    fused: Annotated[bool | None, AfterValidator(lambda value: value or None)] = None
    """Uses the optimizer's fused kernel, which `sgd`, `adam` and `adamw` have."""

    @property
    def fixed_loss_scale(self) -> float | None:
        """fp16's loss scale, or None if it is dynamic."""
        if self.loss_scale == "dynamic":
            return None
        return float(self.loss_scale)


class LoaderSpec(BenchmarkSpec):
    implementation = "bench_runner.benchmarks.loader:LoaderBenchmark"
    is_training = True
    reads_data = True
    runs_model = False
    verifies = False
    only_with_data: Annotated[bool | None, Role.UNHASHED] = None
    """Leaves this benchmark out of the suite if the data is synthetic."""


class CollateSpec(LoaderSpec):
    implementation = "bench_runner.benchmarks.collate:CollateBenchmark"


class PipelineSpec(TrainSpec):
    implementation = "bench_runner.benchmarks.pipeline:build"
    reads_data = True
    is_tunable = False
    only_with_data: Annotated[bool | None, Role.UNHASHED] = None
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

    @property
    def libraries(self) -> tuple[str, ...]:
        if self.diffq is None:
            return ()
        return ("diffq",)

    @property
    def most_steps(self) -> int | None:
        return self.max_steps

    def defaults_for(self, model: ModelSpec) -> dict[str, Any]:
        if model.task_name == "separation" and "optimizer" not in self.model_fields_set:
            return {"optimizer": "adam", "lr": 3e-4}  # as Demucs trains
        return {}

    @model_validator(mode="after")
    def _diffq_is_trained(self) -> Self:
        if self.diffq is not None and self.optimizer == "none":
            raise ValueError("suite.pipeline.diffq needs an optimizer")
        return self


class SeparationSpec(BenchmarkSpec):
    overlap: Annotated[NotNegative, Field(lt=1)] = 0.25
    """The share of a chunk that overlaps the next."""
    shifts: Annotated[Whole, Field(ge=0)] = 1
    """Passes over the track to average, each shifted at random by up to 0.5 s. 0 is one pass with no shift."""
    split: bool = True
    """False gives the model the whole track at once."""
    full_chunks: bool | None = None
    """Pads the last chunk and batch to full size. Null: only if the model or the mode needs fixed shapes."""


class ValidateSpec(SeparationSpec):
    implementation = "bench_runner.benchmarks.validate:build"
    reads_data = True
    needs_real_data = True
    is_one_pass = True
    uses_ranks = True
    pairs = False
    verifies = False
    max_length: Count | None = None
    """A longer track is cut to this many samples, and the row says so. Default: whole tracks."""


class TrackSpec(SeparationSpec):
    implementation = "bench_runner.benchmarks.track:TrackBenchmark"
    is_tunable = True
    is_whole_job = True
    file: Annotated[Text | None, Role.FILE] = None
    """An audio file to separate. Default: noise."""
    length: ChunkSize | None = None
    """The track's length, in seconds (`40s`) or samples. Default: the whole file, or 40 s of noise."""
    time_limit_s: Annotated[Positive | None, Role.UNHASHED] = None
    """Records whether the track takes less than this, and by what margin."""
    stream: Annotated[bool | None, AfterValidator(lambda value: value or None)] = None
    """Reads, separates and writes in blocks, in memory that does not grow with the track."""

    @property
    def libraries(self) -> tuple[str, ...]:
        if self.file or self.stream:
            return ("soundfile",)
        return ()

    @property
    def has_real_input(self) -> bool:
        return self.file is not None

    def check(self, model: ModelSpec) -> None:
        if model.task_name != "separation":
            raise UsageError(f"The track benchmark needs a separation model, which {model.shown_name} is not.")
        if self.stream and not self.split:
            raise UsageError("suite.track.stream needs chunks, and split=false has none. Drop one of the two.")
        if self.length and len(Chunk.parse(self.length).sides) == 2:
            raise UsageError(f"suite.track.length={self.length} is not valid: give seconds (40s) or samples.")

    def defaults_for(self, model: ModelSpec) -> dict[str, Any]:
        if self.file:
            return {}
        return {"length": "40s"}

    def as_reference_for(self, mode: ModeSpec) -> Self:
        # Both sides must pad the track's end alike.
        if mode.is_eager:
            return self
        return self.model_copy(update={"full_chunks": True})

    def columns_for(self, time_s: float) -> Figures:
        limit_s = self.time_limit_s
        if limit_s is None:
            return {}
        return {"time_limit_s": limit_s, "time_limit_met": time_s <= limit_s, "time_margin_s": limit_s - time_s}
