"""The `model` section: one class for each place that a model can come from.

A field with no docstring is filled in while planning, by the source's module in `plan/sources/`.
"""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from bench_runner.specs.inputs import Inputs, Labels, TensorSpec, audio, image
from bench_runner.specs.roles import DerivedFrom, Role
from bench_runner.specs.section import ChunkSize, Count, Positive, Text, Whole
from bench_runner.specs.spec import Spec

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


class ModelSpec(Spec):
    label: Annotated[Text | None, Role.UNHASHED | Role.TEXT] = None
    """The name in tables. Default: the name of the model's YAML file."""
    default_chunk_size: Annotated[ChunkSize | None, Role.UNHASHED | Role.FILLED_IN] = None
    """The chunk size to use where `chunk_size` is not given."""
    loss: Annotated[Text | None, Role.TARGET] = None
    """`cross_entropy` for images, and `l1` or `mse` otherwise; `model` for a `model(x, target)` that returns its
    loss; or your own `file.py:name`, called with the output and the target. Default: the source's or task's."""
    checkpoint: Annotated[Text | None, Role.FILE] = None
    """A weights file, the index of a sharded one, or a folder with either. Default: seeded random weights."""
    checkpoint_key: Annotated[Text | None, Role.TEXT] = None
    """Which set of weights in it, such as `ema`. Default: the one that is not an average."""
    strict: bool = True
    """False loads what matches of the checkpoint, and records the rest."""
    trust_checkpoint: Annotated[bool, Role.UNHASHED | Role.RUNS_CODE] = False
    """Loads the checkpoint as a full pickle, which can run any code."""

    source: str

    fixed_task: ClassVar[TaskName] = "generic"
    planning: ClassVar[str | None] = None  # a module with the functions that `plan/sources/` describes
    may_use_istft: ClassVar[bool] = False

    @property
    def shown_name(self) -> str:
        return self.label or self.source

    @property
    def task_name(self) -> TaskName:
        return getattr(self, "task", None) or self.fixed_task

    @model_validator(mode="after")
    def _loss_suits_task(self) -> Self:
        losses = (*LOSSES[self.task_name], MODELS_OWN_LOSS)
        if self.loss is not None and self.loss not in losses and not _TARGET.fullmatch(self.loss):
            raise ValueError(
                f"model.loss={self.loss} does not suit {self.task_name}. Use {', '.join(losses)} or file.py:name"
            )
        return self


class ResNetModel(ModelSpec):
    fixed_task = "classification"
    implementation = "bench_runner.models.sources.resnet:build"
    depth: Literal[18, 34, 50, 101, 152]
    """The number of layers."""
    num_classes: Count = 1000
    """The classifier's outputs."""


class SegNetModel(ModelSpec):
    fixed_task = "segmentation"
    implementation = "bench_runner.models.sources.segnet:build"
    width: Count = 128
    """The channels of the feature pyramid."""
    num_classes: Count = 19
    """The classes of a pixel."""


class WaveUNetModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.models.sources.waveunet:build"
    width: Count = 32
    """The channels of the first layer. Each further layer doubles them."""
    depth: Count = 5
    """The encoder's layers. Each divides the length by 4."""
    lstm_layers: Annotated[Whole, Field(ge=0)] = 2
    """The layers of the bidirectional LSTM between encoder and decoder."""
    sample_rate: Count = DEFAULT_SAMPLE_RATE
    """Samples a second."""


class DemucsModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.models.sources.demucs:build"
    planning = "bench_runner.plan.sources.demucs"
    may_use_istft = True
    architecture: Architecture | None = None
    """The class to build, unless a pretrained name or a `.th` package gives it."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Arguments of that class, such as `+model.kwargs.channels=32`."""
    name: Annotated[Text | None, Role.PINNED] = None
    """A pretrained model, such as `htdemucs_ft` or `955717e8`."""
    revision: Annotated[Text | None, Role.TEXT, DerivedFrom("name", "pretrained")] = None
    """Its revision on Hugging Face. Default: the latest, which is then pinned."""

    needs = ("demucs.htdemucs",)


class DoraModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.models.sources.dora:build"
    planning = "bench_runner.plan.sources.dora"
    may_use_istft = True
    root: Annotated[Text, Role.UNHASHED | Role.PATH | Role.RUNS_CODE]
    """The Demucs checkout, with its `conf/` and `outputs/xps/`."""
    sig: Annotated[Text, Role.UNHASHED | Role.TEXT]
    """The experiment's Dora signature."""
    overrides: Annotated[list[str], Role.UNHASHED] = []
    """Further overrides of the checkout's config, such as `'["hdemucs.channels=32"]'`."""
    architecture: Architecture | None = None
    arguments: Annotated[Arguments | None, Role.FREE_FORM, DerivedFrom("sig", "overrides")] = None
    training_length_s: Annotated[Positive | None, Role.FILLED_IN] = None
    dora_signature: Annotated[Text | None, Role.UNHASHED | Role.FILLED_IN] = None

    @property
    def libraries(self) -> tuple[str, ...]:
        return () if Path(self.root, "demucs", "__init__.py").exists() else ("demucs.htdemucs",)


class MsstModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.models.sources.msst:build"
    planning = "bench_runner.plan.sources.msst"
    may_use_istft = True
    type: Text
    """MSST's `model_type`, such as `bs_roformer`."""
    config: Annotated[Text, Role.UNHASHED | Role.PATH]
    """Its YAML file."""
    root: Annotated[Text | None, Role.UNHASHED | Role.PATH | Role.RUNS_CODE] = None
    """A checkout of MSST or of a fork. Default: the msst package."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Changes to the file's model arguments, such as `+model.kwargs.depth=2`."""
    contents: Annotated[Arguments | None, Role.FREE_FORM, DerivedFrom("config")] = None

    @property
    def libraries(self) -> tuple[str, ...]:
        return () if self.root else ("msst.utils.settings",)


class HubModel(ModelSpec):
    fixed_task = "classification"
    name: Annotated[Text, Role.PINNED]
    """The model's name in its library."""
    pretrained: bool = False
    """Downloads its weights. The default is true for `hf` alone."""
    revision: Annotated[Text | None, Role.TEXT, DerivedFrom("name", "pretrained")] = None
    """For `hf` and `timm`, the revision on Hugging Face. Default: the latest, which is then pinned. For
    `torchvision`, the weights, such as `IMAGENET1K_V1`."""
    task: ImageTask | None = None
    """Default: the model's own."""
    num_classes: Count | None = None
    """The model's outputs. A pretrained model keeps its own, and this only limits the labels."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Arguments of the model, or for `hf` changes to its config."""
    weights_from: Annotated[Text | None, DerivedFrom("name", "pretrained", "revision")] = None


class HfModel(HubModel):
    needs = (
        "transformers.modeling_utils",
        "transformers.models.auto.processing_auto",
        "transformers.models.auto.modeling_auto",
    )
    implementation = "bench_runner.models.sources.hf:build"
    planning = "bench_runner.plan.sources.hf"


class TimmModel(HubModel):
    needs = ("timm",)
    implementation = "bench_runner.models.sources.timm:build"
    planning = "bench_runner.plan.sources.timm"


class TorchvisionModel(HubModel):
    needs = ("torchvision",)
    implementation = "bench_runner.models.sources.torchvision:build"
    planning = "bench_runner.plan.sources.torchvision"


class CustomModel(ModelSpec):
    implementation = "bench_runner.models.sources.custom:build"
    planning = "bench_runner.plan.sources.custom"
    target: Annotated[Annotated[Text, AfterValidator(check_target)] | None, Role.TARGET] = None
    """The function or class that returns the `nn.Module`: `file.py:name` or `package.module:name`."""
    pickle: Annotated[Text | None, Role.FILE | Role.RUNS_CODE] = None
    """In its place, the file that [`benchmark()`](../python.md) saved a module in."""
    kwargs: Annotated[Arguments, Role.FREE_FORM] = {}
    """Its arguments, such as `+model.kwargs.width=32`."""
    root: Annotated[Text | None, Role.UNHASHED | Role.PATH | Role.RUNS_CODE] = None
    """A further folder to import from."""
    task: TaskName = "generic"
    """What the model does, which gives its targets and loss."""
    input: Inputs | None = None
    """The input's shape, or [several inputs](../models.md#inputs-outputs-and-losses). Default: the task's."""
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
