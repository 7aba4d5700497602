"""Builds a model of the transformers library."""

from dataclasses import replace
from functools import partial
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from bench_runner.models.input_spec import image
from bench_runner.models.model import Audio, Model
from bench_runner.models.sources.hf.inputs import ProcessedInput
from bench_runner.models.sources.hf.loading import class_named, folder_of, load, read_config, switch_off_layerdrop
from bench_runner.models.sources.hf.preprocessing import class_names_of, preprocessing_of
from bench_runner.models.sources.hf.sentence_head import build_head
from bench_runner.models.sources.hf.sentence_modules import read_modules
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.models.tasks import TASKS, ModelTask
from bench_runner.portable.arguments import Logits, TensorsOnly
from bench_runner.portable.pooling import Pooled


def build(config: HfModel) -> Model:
    transformers.utils.logging.disable_progress_bar()
    hf_config = read_config(config)
    task = TASKS[config.task_name](config.loss, config.num_classes)
    if config.head is None:
        model = _image_model(hf_config, config, task)
    elif config.example:
        module, facts = load(class_named(config.head), hf_config, config)
        model = Model(module, task, inputs=(), facts=facts)
    else:
        model = _with_processed_input(config.head, hf_config, config, task)
    if config.pooling:
        modules = read_modules(folder_of(config))
        head = build_head(modules, folder_of(config), config.pretrained)
        model = replace(model, inference_caller=partial(Pooled, modes=modules.modes, head=head))
    return replace(
        model,
        caller=TensorsOnly,
        class_names=partial(class_names_of, hf_config),
        preprocessing=partial(preprocessing_of, folder_of(config)),
    )


def _image_model(hf_config: Any, config: HfModel, task: ModelTask) -> Model:
    """A classifier or a segmenter, which takes a plain batch of images and returns its logits."""
    head = "SemanticSegmentation" if config.task == "segmentation" else "ImageClassification"
    module, facts = load(class_named(f"AutoModelFor{head}"), hf_config, config)
    inputs = image(getattr(hf_config, "num_channels", 3))
    return Model(module, task, inputs, adapter=None if config.example else Logits, facts=facts)


def _with_processed_input(head: str, hf_config: Any, config: HfModel, task: ModelTask) -> Model:
    """A model of any class, with the input that its own tokenizer or processor makes."""
    training_warnings = switch_off_layerdrop(hf_config, config)

    def input_for(module: Any) -> ProcessedInput:
        return ProcessedInput(module, config, folder_of(config), training_warnings)

    module, facts = load(class_named(head), hf_config, config, input_for)
    source = input_for(module)
    audio = Audio(source.sample_rate) if source.sample_rate else None
    return Model(module, task, inputs=(), default_chunk=source.default_chunk, audio=audio, facts=facts, example=source)


def classifies_images(model_type: str) -> bool:
    """Whether transformers has an image classifier for a type of model. Planning asks this in a process of its own."""
    return model_type in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
