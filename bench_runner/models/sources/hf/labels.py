"""Made-up labels, in the form that a transformers head takes for its own loss."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.sources.hf.heads import Head
from bench_runner.status import Unsupported

_BOXES = 7  # in a picture, as in COCO on average
_SAMPLES_A_LETTER, _FRAMES_A_LETTER = 1280, 8  # about 12 letters a second


def labels_for(
    head: Head | None, inputs: dict[str, Tensor], config: Any, takes: Collection[str], generator: torch.Generator
) -> dict[str, Any]:
    first = next(iter(inputs.values()))

    def classes(*shape: int, count: int = config.num_labels) -> Tensor:
        return torch.randint(count, shape, generator=generator)

    if head == "span" and "start_positions" in takes:
        ends = classes(2, len(first), count=first.shape[1]).sort(0).values
        return {"start_positions": ends[0], "end_positions": ends[1]}
    if "return_loss" in takes:
        return {"return_loss": True}
    if head is None or "labels" not in takes:
        raise Unsupported("No labels can be made up for this model's loss. Give them in model.example.")
    if head == "text":
        return {"labels": inputs.get("decoder_input_ids", inputs.get("input_ids", first)).clone()}
    if head == "tokens":
        return {"labels": classes(*inputs["input_ids"].shape)}
    if head == "transcript":
        letters = first.shape[1] // (_SAMPLES_A_LETTER if first.dim() == 2 else _FRAMES_A_LETTER)
        drawn = classes(len(first), max(1, letters), count=config.vocab_size - 1)
        return {"labels": drawn + (drawn >= config.pad_token_id)}  # which is the blank
    if head == "boxes":
        boxes = 0.25 + 0.25 * torch.rand(len(first), _BOXES, 4, generator=generator)
        return {"labels": [{"class_labels": classes(_BOXES), "boxes": own} for own in boxes]}
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return {"labels": classes(len(first), config.num_labels, count=2).float()}
    return {"labels": classes(len(first))}
