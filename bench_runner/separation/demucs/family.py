"""What the demucs and dora sources share: building one of the three architectures, and bags of them."""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.config.chunk import Chunk
from bench_runner.core.columns import Figures
from bench_runner.models.checkpoints.loading import load_weights
from bench_runner.models.input_spec import audio
from bench_runner.models.model import Audio, Model
from bench_runner.models.spec import ModelSpec
from bench_runner.models.tasks import Separation

CLASS_NAMES = {"htdemucs": "HTDemucs", "hdemucs": "HDemucs", "demucs": "Demucs"}
TRAINING_LENGTH_S = 10  # Demucs and HDemucs state a segment of 40 s or more, which is for whole tracks.


def class_of(architecture: str) -> Any:
    """An architecture's class. It is imported late, so that a checkout can take the installed package's place."""
    return getattr(importlib.import_module(f"demucs.{architecture}"), CLASS_NAMES[architecture])


def known_arguments(architecture: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments without those of an old package that the class no longer has. demucs drops them too."""
    accepted = inspect.signature(class_of(architecture)).parameters
    return {name: value for name, value in arguments.items() if name in accepted}


def as_model(
    module: Any, loss: str | None, training_length_s: float | None = None, keep_padding: bool = False
) -> Model:
    """The `Model` for a module of one of the three architectures."""
    pads_to_segment = getattr(module, "use_train_segment", False)
    if pads_to_segment and not keep_padding:
        # HTDemucs pads every input to one length, so chunk_size would change nothing. Trained weights need that.
        module.use_train_segment = False
    valid_length = getattr(module, "valid_length", lambda length: length)
    return Model(
        module,
        Separation(loss),
        audio(module.audio_channels),
        default_chunk=_seconds(module.segment),
        training_chunk=_seconds(training_length_s or min(module.segment, TRAINING_LENGTH_S)),
        audio=Audio(
            module.samplerate,
            valid_length=None if pads_to_segment else valid_length,
            keeps_length=True,
            sources=getattr(module, "sources", None),
        ),
    )


def _seconds(value: float | Fraction) -> Chunk:
    return Chunk(seconds=Fraction(str(value)))


def load_package_weights(module: nn.Module, package: Any, config: ModelSpec) -> Figures:
    """Does what `load_weights` does, also for a package that DiffQ has quantized."""
    name = str(config.checkpoint)
    state = package.get("state") if isinstance(package, dict) else None
    is_quantized = isinstance(state, dict) and state.get("__quantized")
    if not is_quantized or config.checkpoint_key not in (None, "state"):
        return load_weights(module, package, name=name, strict=config.strict, key=config.checkpoint_key)
    try:
        diffq = importlib.import_module("diffq")
    except ImportError:
        raise ImportError(f"{name} is quantized, and needs diffq (licence CC BY-NC): pip install diffq") from None
    diffq.restore_quantized_state(module, state)
    return {"weights": "checkpoint"}


class Bag(nn.Module):
    """A weighted mean of models, for each source."""

    shares: Tensor

    def __init__(self, modules: Sequence[nn.Module], shares: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.models = nn.ModuleList(modules)
        self.register_buffer("shares", torch.tensor(shares)[:, :, None, None], persistent=False)

    def forward(self, mix: Tensor) -> Any:
        return sum(model(mix) * self.shares[index] for index, model in enumerate(self.models))


def as_bag(members: Sequence[Model], weights: Sequence[Sequence[float]]) -> Model:
    """The `Model` for a bag. `weights` has a row for each member, and a column for each source."""
    totals = [sum(column) for column in zip(*weights, strict=True)]
    shares = [[weight / total for weight, total in zip(row, totals, strict=True)] for row in weights]
    bag = Bag([member.module for member in members], shares)
    return replace(members[0], module=bag, members=list(zip(members, shares, strict=True)))
