"""A model of the transformers library."""

import json
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from bench_runner.models.model import Audio, Model
from bench_runner.models.sources.hf.inputs import ProcessedInput
from bench_runner.models.sources.hf.loading import class_named, folder_of, load, own_config, switch_off_layerdrop
from bench_runner.models.tasks import TASKS
from bench_runner.portable.arguments import Called
from bench_runner.specs.inputs import image
from bench_runner.specs.models import HfModel


class Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.inner(pixel_values=pixel_values).logits


class TensorsOnly(Called):
    """Returns a plain dict, which every mode can."""

    def forward(self, *tensors: Tensor) -> Any:
        return {name: x for name, x in super().forward(*tensors).items() if isinstance(x, Tensor)}


def build(config: HfModel) -> Model:
    transformers.utils.logging.disable_progress_bar()
    own, task = own_config(config), TASKS[config.task_name](config.loss, config.num_classes)
    if config.head is None:
        head = "SemanticSegmentation" if config.task == "segmentation" else "ImageClassification"
        module, facts = load(class_named(f"AutoModelFor{head}"), own, config)
        inputs, adapter = image(getattr(own, "num_channels", 3)), None if config.example else Logits
        normalisation = _normalisation(folder_of(config))
        return Model(
            module, task, inputs, adapter=adapter, facts=facts, caller=TensorsOnly, normalisation=normalisation
        )

    in_training = [] if config.example else switch_off_layerdrop(own, config)

    def source_for(module: Any) -> ProcessedInput:
        return ProcessedInput(module, config, folder_of(config), in_training)

    module, facts = load(class_named(config.head), own, config, None if config.example else source_for)
    if config.example:
        return Model(module, task, (), facts=facts, caller=TensorsOnly)
    source = source_for(module)
    audio = Audio(source.sample_rate) if source.sample_rate else None
    return Model(module, task, (), source.own_chunk, audio=audio, facts=facts, example=source, caller=TensorsOnly)


def _normalisation(folder: Path) -> Any:
    file = folder / "preprocessor_config.json"
    own = json.loads(file.read_bytes()) if file.exists() else {}
    pair = own.get("image_mean"), own.get("image_std")
    return pair if all(isinstance(part, list) and len(part) == 3 for part in pair) else None


def classifies_images(model_type: str) -> bool:
    """For planning."""
    return model_type in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
