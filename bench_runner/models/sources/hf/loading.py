"""Builds a class of transformers, and makes sure that no weight which matters is left random."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.core.errors import nearest
from bench_runner.models.sources import hub
from bench_runner.models.sources.hf import timm_resnet
from bench_runner.models.sources.hf.inputs import ProcessedInput
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.portable.outputs import is_finite


def folder_of(config: HfModel) -> Path:
    """The folder with the model's files: the user's, or the one in Hugging Face's cache."""
    if Path(config.name).is_absolute():
        return Path(config.name)
    return hub.download(config.name, ("config.json",), config.revision, offline=True).parent


def read_config(config: HfModel) -> Any:
    """The model's transformers config, with the changes of `model.kwargs`."""
    try:
        hf_config = transformers.AutoConfig.from_pretrained(folder_of(config), trust_remote_code=False)
    except ValueError as error:
        raise ValueError(
            f"transformers {transformers.__version__} cannot build {config.name}, and remote code is never run. "
            f"Update it, or build the model in a function of your own as model.target. {str(error).split('. ')[0]}"
        ) from None
    for key, value in config.kwargs.items():
        if not hasattr(hf_config, key):
            raise ValueError(f"model.kwargs.{key} is not a key of {type(hf_config).__name__}.")
        setattr(hf_config, key, value)
    return hf_config


def switch_off_layerdrop(hf_config: Any, config: HfModel) -> list[str]:
    """Sets each LayerDrop rate that the user has not given to zero, and returns a warning for each.

    Otherwise each training step would be other work, and a trace or a peak would be that of one lucky step.
    """
    warnings = []
    sub_configs = [getattr(hf_config, name, None) for name in hf_config.sub_configs]
    for part in filter(None, [hf_config, *sub_configs]):
        for key, rate in vars(part).items():
            is_given = part is hf_config and key in config.kwargs
            if key.endswith("layerdrop") and rate and not is_given:
                setattr(part, key, 0.0)
                warnings.append(f"The model's {key} of {rate} is off, so that every step runs every layer.")
    return warnings


def class_named(name: str) -> Any:
    """The model class of transformers with this name."""
    model_class = getattr(transformers, name, None)
    if not isinstance(model_class, type) or not hasattr(model_class, "from_pretrained"):
        auto_classes = [attribute for attribute in dir(transformers) if attribute.startswith("AutoModel")]
        hint = nearest(name, auto_classes, most_listed=0)
        raise ValueError(f"transformers has no class {name}. Give model.head, such as AutoModel. {hint}")
    return model_class


def load(
    model_class: Any, hf_config: Any, config: HfModel, input_for: Callable[[Any], ProcessedInput] | None = None
) -> tuple[nn.Module, Figures]:
    """Builds the module, and returns it with the facts about its weights.

    With `input_for`, a trial call can show that weights which the checkpoint lacks do not matter.
    """
    warnings: list[str] = []
    facts: Figures = {"warnings": warnings}
    options = {}
    replaces_backbone = timm_resnet.is_needed(hf_config)
    if replaces_backbone:
        options["key_mapping"] = timm_resnet.replace_in(hf_config)
        warnings.append(timm_resnet.WARNING)
    if config.pretrained:
        module, report = model_class.from_pretrained(
            folder_of(config), config=hf_config, output_loading_info=True, trust_remote_code=False, **options
        )
        facts["weights"] = "pretrained"
        # transformers leaves a missing layer random, with only a warning.
        missing = sorted(report["missing_keys"])
        if missing and not (input_for and _are_unused(module, missing, input_for(module))):
            problem = f"{config.name} has no weights for {len(missing)} keys, such as {', '.join(missing[:3])}."
            if config.strict:
                raise ValueError(f"{problem} model.strict=false leaves those random.")
            facts |= {"weights": "partial", "checkpoint_mismatch": {"missing": missing}}
            warnings.append(problem)
        elif missing:
            module.unused_weights = missing  # They are random, so an export must not expect the user's to be the same.
    else:
        hf_config.num_labels = config.num_classes or hf_config.num_labels
        if hasattr(model_class, "from_config"):  # an Auto class
            module = model_class.from_config(hf_config, trust_remote_code=False)
        else:
            module = model_class(hf_config)
    if replaces_backbone:
        timm_resnet.train_like_timm(module)
    return module, facts


def _are_unused(module: nn.Module, names: list[str], source: ProcessedInput) -> bool:
    """Whether these weights cannot reach the output, as an embedding that only training masks with, or an idle pooler.

    They are filled with NaN for one call.
    """
    state = module.state_dict()
    if not all(name in state and state[name].is_floating_point() for name in names):
        return False
    initial = {name: state[name].clone() for name in names}
    for name in names:
        state[name].fill_(torch.nan)
    with torch.no_grad():
        output = module(**source.small_example())
    are_unused = is_finite(output)
    for name, values in initial.items():
        if are_unused:  # A weight that has no initialiser holds whatever was in its memory.
            values = torch.rand_like(values)
        state[name].copy_(values)
    return are_unused
