"""Synthetic labels, in the form that a transformers head takes for its own loss."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.sources.hf.heads import Head
from bench_runner.status import Unsupported

_BOXES = 7  # in a picture, as in COCO on average
# Speech has about 12 letters a second.
_SAMPLES_PER_LETTER = 1280
_FRAMES_PER_LETTER = 8


def labels_for(
    head: Head | None, inputs: dict[str, Tensor], config: Any, parameters: Collection[str], generator: torch.Generator
) -> dict[str, Any]:
    """The keyword arguments that make a model return its loss. `parameters` are those of its `forward`."""
    main_input = next(iter(inputs.values()))
    batch_size = len(main_input)

    def classes(*shape: int, count: int = config.num_labels) -> Tensor:
        return torch.randint(count, shape, generator=generator)

    if head == "span" and "start_positions" in parameters:
        starts, ends = classes(2, batch_size, count=main_input.shape[1]).sort(0).values
        return {"start_positions": starts, "end_positions": ends}
    if "return_loss" in parameters:
        return {"return_loss": True}
    if head is None or "labels" not in parameters:
        raise Unsupported("No labels can be made up for this model's loss. Give them in model.example.")
    if head == "text":
        return {"labels": inputs.get("decoder_input_ids", inputs.get("input_ids", main_input)).clone()}
    if head == "tokens":
        return {"labels": classes(*inputs["input_ids"].shape)}
    if head == "transcript":
        steps_per_letter = _SAMPLES_PER_LETTER if main_input.dim() == 2 else _FRAMES_PER_LETTER
        length = max(1, main_input.shape[1] // steps_per_letter)
        letters = classes(batch_size, length, count=config.vocab_size - 1)
        return {"labels": letters + (letters >= config.pad_token_id)}  # skips the padding token, which is CTC's blank
    if head == "boxes":
        batch = 0.25 + 0.25 * torch.rand(batch_size, _BOXES, 4, generator=generator)
        return {"labels": [{"class_labels": classes(_BOXES), "boxes": boxes} for boxes in batch]}
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return {"labels": classes(batch_size, config.num_labels, count=2).float()}
    return {"labels": classes(batch_size)}
