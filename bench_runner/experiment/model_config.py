"""The `model` section: one class for each place that a model can come from."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, PlainValidator, model_validator

from bench_runner.experiment.section import ChunkSize, Count, Section, Text, Whole

TaskName = Literal["classification", "segmentation", "separation", "generic"]

LOSSES: dict[str, tuple[str, ...]] = {  # The first is the task's default.
    "classification": ("cross_entropy",),
    "segmentation": ("cross_entropy",),
    "separation": ("l1", "mse"),
    "generic": ("l1", "mse"),
}
DEFAULT_SAMPLE_RATE = 44100
IMAGE_SHAPE: list[int | str] = ["batch", 3, "chunk", "chunk"]
AUDIO_SHAPE: list[int | str] = ["batch", 2, "chunk"]


def _target(value: str) -> str:
    if not re.fullmatch(r".+:[^\W\d][\w.]*", value):
        raise ValueError("give file.py:name or package.module:name")
    return value


def _shape(value: Any) -> list[int | str]:
    if not isinstance(value, list) or not all(
        size in ("batch", "chunk") or (type(size) is int and size > 0) for size in value
    ):
        raise ValueError("give a list of sizes and the words batch and chunk, such as [batch,3,chunk,chunk]")
    return value


Target = Annotated[Text, AfterValidator(_target)]
Shape = Annotated[list[int | str], PlainValidator(_shape)]


class AnyModel(Section):
    label: Text | None = None
    """The name in tables. Default: the name of the model's YAML file."""
    default_chunk_size: ChunkSize | None = None
    """The chunk size to use where `chunk_size` is not given."""
    loss: Text | None = None
    """`cross_entropy` for images; `l1` (default) or `mse` for the other tasks."""

    @property
    def task_name(self) -> TaskName:
        raise NotImplementedError

    @property
    def libraries(self) -> tuple[str, ...]:
        """The optional modules that build this model."""
        return ()

    @model_validator(mode="after")
    def _loss_suits_task(self) -> Self:
        losses = LOSSES[self.task_name]
        if self.loss is not None and self.loss not in losses:
            raise ValueError(f"model.loss={self.loss} does not suit {self.task_name}. Use {' or '.join(losses)}")
        return self


class ResNetModel(AnyModel):
    source: Literal["resnet"]
    depth: Literal[18, 34, 50, 101, 152]
    """The number of layers."""
    num_classes: Count = 1000
    """The classifier's outputs."""

    @property
    def task_name(self) -> TaskName:
        return "classification"


class SegNetModel(AnyModel):
    source: Literal["segnet"]
    width: Count = 128
    """The channels of the feature pyramid."""
    num_classes: Count = 19
    """The classes of a pixel."""

    @property
    def task_name(self) -> TaskName:
        return "segmentation"


class WaveUNetModel(AnyModel):
    source: Literal["waveunet"]
    width: Count = 32
    """The channels of the first layer. Each further layer doubles them."""
    depth: Count = 5
    """The encoder's layers. Each divides the length by 4."""
    lstm_layers: Annotated[Whole, Field(ge=0)] = 2
    """The layers of the bidirectional LSTM between encoder and decoder."""
    sample_rate: Count = DEFAULT_SAMPLE_RATE
    """Samples a second."""

    @property
    def task_name(self) -> TaskName:
        return "separation"


class DemucsModel(AnyModel):
    source: Literal["demucs"]
    architecture: Literal["htdemucs", "hdemucs", "demucs"]
    """The class to build."""
    kwargs: dict[str, JsonValue] = {}
    """Arguments of that class, such as `+model.kwargs.channels=32`."""

    @property
    def task_name(self) -> TaskName:
        return "separation"

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("demucs.htdemucs",)


class CustomModel(AnyModel):
    source: Literal["custom"]
    target: Target
    """The function or class that returns the `nn.Module`: `file.py:name` or `package.module:name`."""
    kwargs: dict[str, JsonValue] = {}
    """Its arguments, such as `+model.kwargs.width=32`."""
    task: TaskName = "generic"
    """What the model does, which gives its targets and loss."""
    input: Shape | None = None
    """The input's shape. `batch` and `chunk` stand for the swept values. Default: the task's."""
    num_classes: Count | None = None
    """The range of the labels. Default: the size of the output's second axis."""
    sample_rate: Count | None = None
    """Samples a second, for an audio model. Default: 44100 for separation."""

    @property
    def task_name(self) -> TaskName:
        return self.task

    @property
    def shape(self) -> list[int | str]:
        if self.input is not None:
            return self.input
        return AUDIO_SHAPE if self.task == "separation" else IMAGE_SHAPE

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if self.input is None and self.task == "generic":
            raise ValueError("Give the input's shape, such as model.input='[batch,3,chunk,chunk]', or set model.task")
        return self


ModelConfig = Annotated[
    ResNetModel | SegNetModel | WaveUNetModel | DemucsModel | CustomModel, Field(discriminator="source")
]
