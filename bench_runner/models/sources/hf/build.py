"""A model of the transformers library."""

from functools import partial
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from bench_runner.models.input_spec import image
from bench_runner.models.model import Audio, Model
from bench_runner.models.sources.hf.inputs import ProcessedInput
from bench_runner.models.sources.hf.loading import class_named, folder_of, load, own_config, switch_off_layerdrop
from bench_runner.models.sources.hf.preprocessing import class_names_of, preprocessing_of
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.models.tasks import TASKS
from bench_runner.portable.arguments import Logits, TensorsOnly


def build(config: HfModel) -> Model:
    transformers.utils.logging.disable_progress_bar()
    own, task = own_config(config), TASKS[config.task_name](config.loss, config.num_classes)
    shared: dict[str, Any] = {"caller": TensorsOnly, "class_names": partial(class_names_of, own)}
    shared["preprocessing"] = partial(preprocessing_of, folder_of(config))
    if config.head is None:
        head = "SemanticSegmentation" if config.task == "segmentation" else "ImageClassification"
        module, facts = load(class_named(f"AutoModelFor{head}"), own, config)
        inputs, adapter = image(getattr(own, "num_channels", 3)), None if config.example else Logits
        return Model(module, task, inputs, adapter=adapter, facts=facts, **shared)

    in_training = [] if config.example else switch_off_layerdrop(own, config)

    def source_for(module: Any) -> ProcessedInput:
        return ProcessedInput(module, config, folder_of(config), in_training)

    module, facts = load(class_named(config.head), own, config, None if config.example else source_for)
    if config.example:
        return Model(module, task, (), facts=facts, **shared)
    source = source_for(module)
    audio = Audio(source.sample_rate) if source.sample_rate else None
    return Model(module, task, (), source.own_chunk, audio=audio, facts=facts, example=source, **shared)


def classifies_images(model_type: str) -> bool:
    """For planning."""
    return model_type in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
