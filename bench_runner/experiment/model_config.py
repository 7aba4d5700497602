"""The `model` section: one class for each place that a model can come from.

A field with no docstring is filled in while planning, by the source's module in `experiment/sources/`.
"""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from bench_runner.experiment.input_config import Inputs, Labels, TensorSpec, audio, image
from bench_runner.experiment.section import ChunkSize, Count, Positive, Section, Text, Whole

TaskName = Literal["classification", "segmentation", "separation", "generic"]
ImageTask = Literal["classification", "segmentation"]
Architecture = Literal["htdemucs", "hdemucs", "demucs"]
Arguments = dict[str, JsonValue]

LOSSES: dict[str, tuple[str, ...]] = {  # The first is the task's default.
    "classification": ("cross_entropy",),
    "segmentation": ("cross_entropy",),
    "separation": ("l1", "mse"),
    "generic": ("l1", "mse"),
}
MODELS_OWN_LOSS = "model"
DEFAULT_SAMPLE_RATE = 44100

_TARGET = re.compile(r".+:[^\W\d][\w.]*")


def check_target(value: str) -> str:
    if not _TARGET.fullmatch(value):
        raise ValueError("give file.py:name or package.module:name")
    return value


class AnyModel(Section):
    label: Text | None = None
    """The name in tables. Default: the name of the model's YAML file."""
    default_chunk_size: ChunkSize | None = None
    """The chunk size to use where `chunk_size` is not given."""
    loss: Text | None = None
    """`cross_entropy` for images, and `l1` or `mse` otherwise; `model` for a `model(x, target)` that returns its
    loss; or your own `file.py:name`, called with the output and the target. Default: the source's or task's."""
    checkpoint: Text | None = None
    """A weights file, the index of a sharded one, or a folder with either. Default: seeded random weights."""
    checkpoint_key: Text | None = None
    """Which set of weights in it, such as `ema`. Default: the one that is not an average."""
    strict: bool = True
    """False loads what matches of the checkpoint, and records the rest."""
    trust_checkpoint: bool = False
    """Loads the checkpoint as a full pickle, which can run any code."""

    fixed_task: ClassVar[TaskName] = "generic"
    needs: ClassVar[tuple[str, ...]] = ()

    @property
    def task_name(self) -> TaskName:
        return getattr(self, "task", None) or self.fixed_task

    @property
    def libraries(self) -> tuple[str, ...]:
        """The optional modules that build this model. The fork server imports them once."""
        return self.needs

    @model_validator(mode="after")
    def _loss_suits_task(self) -> Self:
        losses = (*LOSSES[self.task_name], MODELS_OWN_LOSS)
        if self.loss is not None and self.loss not in losses and not _TARGET.fullmatch(self.loss):
            raise ValueError(
                f"model.loss={self.loss} does not suit {self.task_name}. Use {', '.join(losses)} or file.py:name"
            )
        return self


class ResNetModel(AnyModel):
    fixed_task = "classification"
    source: Literal["resnet"]
    depth: Literal[18, 34, 50, 101, 152]
    """The number of layers."""
    num_classes: Count = 1000
    """The classifier's outputs."""


class SegNetModel(AnyModel):
    fixed_task = "segmentation"
    source: Literal["segnet"]
    width: Count = 128
    """The channels of the feature pyramid."""
    num_classes: Count = 19
    """The classes of a pixel."""


class WaveUNetModel(AnyModel):
    fixed_task = "separation"
    source: Literal["waveunet"]
    width: Count = 32
    """The channels of the first layer. Each further layer doubles them."""
    depth: Count = 5
    """The encoder's layers. Each divides the length by 4."""
    lstm_layers: Annotated[Whole, Field(ge=0)] = 2
    """The layers of the bidirectional LSTM between encoder and decoder."""
    sample_rate: Count = DEFAULT_SAMPLE_RATE
    """Samples a second."""


class DemucsModel(AnyModel):
    fixed_task = "separation"
    source: Literal["demucs"]
    architecture: Architecture | None = None
    """The class to build, unless a pretrained name or a `.th` package gives it."""
    kwargs: Arguments = {}
    """Arguments of that class, such as `+model.kwargs.channels=32`."""
    name: Text | None = None
    """A pretrained model, such as `htdemucs_ft` or `955717e8`."""
    revision: Text | None = None
    """Its revision on Hugging Face. Default: the latest, which is then pinned."""

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("demucs.htdemucs",)


class DoraModel(AnyModel):
    fixed_task = "separation"
    source: Literal["dora"]
    root: Text
    """The Demucs checkout, with its `conf/` and `outputs/xps/`."""
    sig: Text
    """The experiment's Dora signature."""
    overrides: list[str] = []
    """Further overrides of the checkout's config, such as `'["hdemucs.channels=32"]'`."""
    architecture: Architecture | None = None
    arguments: Arguments | None = None
    training_length_s: Positive | None = None
    dora_signature: Text | None = None

    @property
    def libraries(self) -> tuple[str, ...]:
        return () if Path(self.root, "demucs", "__init__.py").exists() else ("demucs.htdemucs",)


class MsstModel(AnyModel):
    fixed_task = "separation"
    source: Literal["msst"]
    type: Text
    """MSST's `model_type`, such as `bs_roformer`."""
    config: Text
    """Its YAML file."""
    root: Text | None = None
    """A checkout of MSST or of a fork. Default: the msst package."""
    kwargs: Arguments = {}
    """Changes to the file's model arguments, such as `+model.kwargs.depth=2`."""
    contents: Arguments | None = None

    @property
    def libraries(self) -> tuple[str, ...]:
        return () if self.root else ("msst.utils.settings",)


class HubModel(AnyModel):
    fixed_task = "classification"
    name: Text
    """The model's name in its library."""
    pretrained: bool = False
    """Downloads its weights. The default is true for `hf` alone."""
    revision: Text | None = None
    """For `hf` and `timm`, the revision on Hugging Face. Default: the latest, which is then pinned. For
    `torchvision`, the weights, such as `IMAGENET1K_V1`."""
    task: ImageTask | None = None
    """Default: the model's own."""
    num_classes: Count | None = None
    """The model's outputs. A pretrained model keeps its own, and this only limits the labels."""
    kwargs: Arguments = {}
    """Arguments of the model, or for `hf` changes to its config."""
    weights_from: Text | None = None


class HfModel(HubModel):
    needs = (
        "transformers.modeling_utils",
        "transformers.models.auto.processing_auto",
        "transformers.models.auto.modeling_auto",
    )
    source: Literal["hf"]


class TimmModel(HubModel):
    needs = ("timm",)
    source: Literal["timm"]


class TorchvisionModel(HubModel):
    needs = ("torchvision",)
    source: Literal["torchvision"]


class CustomModel(AnyModel):
    source: Literal["custom"]
    target: Annotated[Text, AfterValidator(check_target)] | None = None
    """The function or class that returns the `nn.Module`: `file.py:name` or `package.module:name`."""
    pickle: Text | None = None
    """In its place, the file that [`benchmark()`](python.md) saved a module in."""
    kwargs: Arguments = {}
    """Its arguments, such as `+model.kwargs.width=32`."""
    root: Text | None = None
    """A further folder to import from."""
    task: TaskName = "generic"
    """What the model does, which gives its targets and loss."""
    input: Inputs | None = None
    """The input's shape, or [several inputs](models.md#inputs-outputs-and-losses). Default: the task's."""
    labels: Labels | None = None
    """The training target's shape and type, written like one input. Default: the task's."""
    output: Text | Annotated[Whole, Field(ge=0)] | None = None
    """The key or index of the output to take the loss on. Default: `logits`, `out`, or the first tensor."""
    num_classes: Count | None = None
    """The range of the labels. Default: the size of the output's second axis."""
    sample_rate: Count | None = None
    """Samples a second, for an audio model. Default: 44100 for separation."""

    @property
    def inputs(self) -> list[TensorSpec]:
        return self.input or (audio() if self.task == "separation" else image())

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.target is None) == (self.pickle is None):
            raise ValueError("Give model.target, such as net.py:build")
        if self.input is None and self.task == "generic":
            raise ValueError("Give the input's shape, such as model.input='[batch,3,chunk,chunk]', or set model.task")
        return self


ModelConfig = Annotated[
    ResNetModel
    | SegNetModel
    | WaveUNetModel
    | DemucsModel
    | DoraModel
    | MsstModel
    | HfModel
    | TimmModel
    | TorchvisionModel
    | CustomModel,
    Field(discriminator="source"),
]
