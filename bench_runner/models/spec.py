"""The keys of the `model` section that several sources share. Each source's `spec.py` adds its own.

A field with no docstring is filled in while planning, by the source's `planning.py`.
"""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import ChunkSize, Count, Text, Whole
from bench_runner.config.spec import Spec
from bench_runner.core.targets import is_saved_file, with_colon
from bench_runner.models.input_spec import Inputs, Labels, TensorSpec, audio, image

TaskName = Literal["classification", "segmentation", "separation", "tokens", "generic"]
ImageTask = Literal["classification", "segmentation"]
Arguments = dict[str, JsonValue]

LOSSES: dict[str, tuple[str, ...]] = {  # The first is the task's default.
    "classification": ("cross_entropy",),
    "segmentation": ("cross_entropy",),
    "separation": ("l1", "mse"),
    "tokens": ("cross_entropy",),
    "generic": ("l1", "mse"),
}
MODELS_OWN_LOSS = "model"
DEFAULT_SAMPLE_RATE = 44100

_TARGET = re.compile(r".+:[^\W\d][\w.]*")


def check_target(value: str) -> str:
    """The target in the form `place:name`. Raises ValueError for a value that is no target."""
    target = with_colon(value)
    if not _TARGET.fullmatch(target):
        raise ValueError("give file.py:name or package.module:name")
    return target


def _target_or_file(value: str) -> str:
    if is_saved_file(value):
        return value
    target = with_colon(value)
    if not _TARGET.fullmatch(target):
        raise ValueError("give file.py:name or package.module:name, or a saved file such as NAME.pt")
    return target


def _target_or_method(value: str) -> str:
    if value.isidentifier():
        return value
    return check_target(value)


TargetOrFile = Annotated[Text, AfterValidator(_target_or_file)]


class ModelSpec(Spec):
    """The keys that every model has."""

    label: Annotated[Text | None, Role.UNHASHED | Role.TEXT] = None
    """The name in tables. Default: the name of the model's YAML file."""
    default_chunk_size: Annotated[ChunkSize | None, Role.UNHASHED | Role.FILLED_IN] = None
    """The chunk size to use where `chunk_size` is not given."""
    loss: Annotated[Annotated[Text, AfterValidator(with_colon)] | None, Role.TARGET] = None
    """`cross_entropy` for images, and `l1` or `mse` otherwise; `model` for a `model(x, target)` that returns its
    loss; or your own `file.py:name`, called with the output and the target. Default: the source's or task's."""
    checkpoint: Annotated[Text | None, Role.FILE] = None
    """A weights file, the index of a sharded one, or a folder with either. Default: seeded random weights."""
    checkpoint_key: Annotated[Text | None, Role.TEXT] = None
    """Which set of weights in it, such as `ema`. Default: the one that is not an average."""
    strict: bool = True
    """False loads what matches of the checkpoint, and records the rest."""
    trust_checkpoint: Annotated[bool, Role.UNHASHED | Role.RUNS_CODE] = False
    """Loads the checkpoint, and a saved example or module, as a full pickle, which can run any code."""
    example: Annotated[TargetOrFile | None, Role.TARGET | Role.CONTENT] = None
    """[A real input](../guides/models.md#real-examples): `file.py:name`, called with the batch and chunk sizes, or a
    saved file. Default: noise."""
    step: Annotated[Annotated[Text, AfterValidator(_target_or_method)] | None, Role.TARGET] = None
    """[Your own training step](../guides/models.md#your-own-training-step): `file.py:name`, or a method of the model
    such as `training_step`."""

    source: str

    fixed_task: ClassVar[TaskName] = "generic"  # the task, unless the source has a `task` key that is set
    planning: ClassVar[str | None] = None  # a module with the functions that `config.planning.model_sources` describes
    may_use_istft: ClassVar[bool] = False

    @property
    def makes_own_input(self) -> bool:
        """Whether the input comes from an example or a processor. Then only a worker knows its shapes."""
        return self.example is not None

    @property
    def saved_example(self) -> str | None:
        """The key that names the file with the model's input, if there is such a file."""
        if self.example and is_saved_file(self.example):
            return "example"
        return None

    @property
    def trusts_example(self) -> bool:
        """Whether a saved example may be loaded as a full pickle."""
        return self.trust_checkpoint

    @property
    def has_real_example(self) -> bool:
        return bool(self.example or self.saved_example)

    @property
    def shown_name(self) -> str:
        return self.label or self.source

    @property
    def task_name(self) -> TaskName:
        try:
            return object.__getattribute__(self, "task") or self.fixed_task  # In pydantic's `getattr`, a miss is slow.
        except AttributeError:
            return self.fixed_task

    @model_validator(mode="after")
    def _loss_suits_task(self) -> Self:
        losses = (*LOSSES[self.task_name], MODELS_OWN_LOSS)
        if self.loss is not None and self.loss not in losses and not _TARGET.fullmatch(self.loss):
            raise ValueError(
                f"model.loss={self.loss} does not suit {self.task_name}. Use {', '.join(losses)} or file.py:name"
            )
        return self


class HubModel(ModelSpec):
    """The keys of a model that a library builds by name."""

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


class UsersModel(ModelSpec):
    """The keys of a model of the user's, whose inputs and task have to be described."""

    method: Annotated[Text | None, Role.TEXT] = None
    """The method to measure, such as `encode`. Default: `forward`."""
    root: Annotated[Text | None, Role.UNHASHED | Role.PATH | Role.RUNS_CODE] = None
    """A further folder to import from."""
    task: TaskName = "generic"
    """What the model does, which gives its targets and loss."""
    input: Inputs | None = None
    """The input's shape, or [several inputs](../guides/models.md#inputs-outputs-and-losses). Default: the task's."""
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
        """`model.input`, or else the task's usual input."""
        if self.input:
            return self.input
        if self.task == "separation":
            return audio()
        return image()

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if self.input and self.example:
            raise ValueError("Give model.input or model.example, not both")
        if self.input is None and self.task in ("generic", "tokens") and not self.makes_own_input:
            raise ValueError(
                "Give the input's shape, such as model.input='[batch,3,chunk,chunk]', or set model.task. "
                "For a real input, give model.example"
            )
        return self
