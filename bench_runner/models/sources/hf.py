"""An image model of the transformers library."""

from typing import Any

import transformers
from torch import Tensor, nn

from bench_runner.models.model import Model
from bench_runner.models.tasks import TASKS
from bench_runner.specs.inputs import image
from bench_runner.specs.models import HfModel


class Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.inner(pixel_values=pixel_values).logits


def build(config: HfModel) -> Model:
    transformers.utils.logging.disable_progress_bar()
    where: dict[str, Any] = {"revision": config.revision, "local_files_only": True, "trust_remote_code": False}
    own = transformers.AutoConfig.from_pretrained(config.name, **where)
    for key, value in config.kwargs.items():
        if not hasattr(own, key):
            raise ValueError(f"model.kwargs.{key} is not a key of {type(own).__name__}.")
        setattr(own, key, value)
    is_segmenter = config.task == "segmentation"
    auto = (
        transformers.AutoModelForSemanticSegmentation if is_segmenter else transformers.AutoModelForImageClassification
    )
    facts: dict[str, Any] = {}
    if config.pretrained:
        module, report = auto.from_pretrained(config.name, config=own, output_loading_info=True, **where)
        facts["weights"] = "pretrained"
        # transformers leaves a missing layer random, with only a warning.
        if missing := sorted(report["missing_keys"]):
            problem = f"{config.name} has no weights for {len(missing)} keys, such as {', '.join(missing[:3])}."
            if config.strict:
                raise ValueError(f"{problem} model.strict=false leaves those random.")
            facts = {"weights": "partial", "checkpoint_mismatch": {"missing": missing}, "warnings": [problem]}
    else:
        own.num_labels = config.num_classes or own.num_labels
        module = auto.from_config(own, trust_remote_code=False)
    task = TASKS[config.task_name](config.loss, config.num_classes)
    return Model(module, task, image(getattr(own, "num_channels", 3)), adapter=Logits, facts=facts)
