"""Prepares a request's real texts, pictures or recordings as a `pipeline` of transformers does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers
from torch import Tensor

from bench_runner.models.examples.source import ExampleSource, Modality
from bench_runner.models.sources.hf.inputs import ProcessedInput
from bench_runner.models.sources.hf.loading import folder_of, read_config
from bench_runner.models.sources.hf.spec import HfModel


@dataclass(frozen=True)
class Processor:
    """A model's own tokenizer or processor, with what must be known to read its items."""

    modality: Modality
    prepare: Callable[[Sequence[Any]], Any]
    channels: int = 1
    sample_rate: int | None = None
    most_samples: int | None = None


def processor_of(source: ProcessedInput, sides: tuple[int, ...] = ()) -> Processor:
    """Returns the processor of a model with a head. `sides` are the most tokens or samples, or a picture's size."""
    if source.modality == "text":
        return Processor("text", partial(source.process_texts, sides=sides))
    if source.modality == "image":
        return Processor("image", partial(source.process_pictures, sides=sides), channels=source.channels)
    lengths = [length for length in (*sides[:1], source.window) if length]
    return Processor(
        "audio", source.process_recordings, sample_rate=source.sample_rate, most_samples=min(lengths, default=None)
    )


def preparation_of(
    example: ExampleSource | None, options: HfModel, sides: tuple[int, ...], is_default_size: bool
) -> Processor | None:
    """Returns the model's processor. None if it has none, or an image classifier is to run at another size."""
    if isinstance(example, ProcessedInput):
        return processor_of(example, sides)
    folder = folder_of(options)
    if example or not is_default_size or not any(folder.glob("*processor_config.json")):
        return None
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

    def pixels_of(pictures: Sequence[Any]) -> Tensor:
        pixels: Tensor = processor(images=list(pictures), return_tensors="pt")["pixel_values"]
        return pixels

    return Processor("image", pixels_of, channels=getattr(read_config(options), "num_channels", 3))


def keeps_aspect(options: str) -> bool:
    """Whether the model's processor gives a wide picture another size than a tall one. `options` is JSON.

    Planning asks this in a process of its own.
    """
    from PIL import Image

    folder = folder_of(HfModel.model_validate_json(options))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    wide, tall = (processor(images=Image.new("RGB", size), return_tensors="pt") for size in ((640, 360), (360, 640)))
    return bool(wide["pixel_values"].shape != tall["pixel_values"].shape)
