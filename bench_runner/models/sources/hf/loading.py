"""Builds a class of transformers, and makes sure that no weight which matters is left random."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.core.errors import nearest
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.sources import hub
from bench_runner.models.sources.hf import timm_resnet
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.portable.outputs import is_finite


def folder_of(config: HfModel) -> Path:
    if Path(config.name).is_absolute():
        return Path(config.name)
    return hub.download(config.name, ("config.json",), config.revision, offline=True).parent


def own_config(config: HfModel) -> Any:
    try:
        own = transformers.AutoConfig.from_pretrained(folder_of(config), trust_remote_code=False)
    except ValueError as error:
        raise ValueError(
            f"transformers {transformers.__version__} cannot build {config.name}, and remote code is never run. "
            f"Update it, or build the model in a function of your own as model.target. {str(error).split('. ')[0]}"
        ) from None
    for key, value in config.kwargs.items():
        if not hasattr(own, key):
            raise ValueError(f"model.kwargs.{key} is not a key of {type(own).__name__}.")
        setattr(own, key, value)
    return own


def switch_off_layerdrop(own: Any, config: HfModel) -> list[str]:
    """Or each training step would be other work, and a trace or a peak would be that of one lucky step."""
    warnings = []
    for part in (own, *(getattr(own, name, None) for name in own.sub_configs)):
        for key, rate in vars(part).items() if part else ():
            if key.endswith("layerdrop") and rate and not (part is own and key in config.kwargs):
                setattr(part, key, 0.0)
                warnings.append(f"The model's {key} of {rate} is off, so that every step runs every layer.")
    return warnings


def class_named(name: str) -> Any:
    if not isinstance(kind := getattr(transformers, name, None), type) or not hasattr(kind, "from_pretrained"):
        hint = nearest(name, [one for one in dir(transformers) if one.startswith("AutoModel")], most_listed=0)
        raise ValueError(f"transformers has no class {name}. Give model.head, such as AutoModel. {hint}")
    return kind


def load(
    kind: Any, own: Any, config: HfModel, source_for: Callable[[Any], Any] | None = None
) -> tuple[nn.Module, Figures]:
    """`source_for` gives a module's `ProcessedInput`."""
    warnings, renamed = list[str](), {}
    if lacks_timm := timm_resnet.is_needed(own):
        renamed = {"key_mapping": timm_resnet.replace_in(own)}
        warnings.append(timm_resnet.WARNING)
    facts: Figures = {"warnings": warnings}
    if config.pretrained:
        module, report = kind.from_pretrained(
            folder_of(config), config=own, output_loading_info=True, trust_remote_code=False, **renamed
        )
        facts["weights"] = "pretrained"
        # transformers leaves a missing layer random, with only a warning.
        missing = sorted(report["missing_keys"])
        if missing and not (source_for and _are_unused(module, missing, source_for(module))):
            problem = f"{config.name} has no weights for {len(missing)} keys, such as {', '.join(missing[:3])}."
            if config.strict:
                raise ValueError(f"{problem} model.strict=false leaves those random.")
            facts |= {"weights": "partial", "checkpoint_mismatch": {"missing": missing}}
            warnings.append(problem)
    else:
        own.num_labels = config.num_classes or own.num_labels
        module = kind.from_config(own, trust_remote_code=False) if hasattr(kind, "from_config") else kind(own)
    if lacks_timm:
        timm_resnet.train_like_timm(module)
    return module, facts


def _are_unused(module: nn.Module, names: list[str], source: Any) -> bool:
    """Whether they cannot reach the output, as an embedding that only training masks with, or an idle pooler."""
    state = module.state_dict()
    if not all(name in state and state[name].is_floating_point() for name in names):
        return False
    made = {name: state[name].clone() for name in names}
    for name in names:
        state[name].fill_(torch.nan)
    with torch.no_grad():
        output = module(**source.make(InputRequest(1, source.small_sides, "inference", 0)))
    is_unused = is_finite(output)
    for name, values in made.items():  # One that has no initialiser holds whatever was in its memory.
        state[name].copy_(torch.rand_like(values) if is_unused else values)
    return is_unused
