"""The user's own model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.models.model import Audio, Model
from bench_runner.models.pickled import load_module
from bench_runner.models.tasks import TASKS
from bench_runner.models.user_code import add_import_folder, import_target
from bench_runner.specs.models import DEFAULT_SAMPLE_RATE, CustomModel


class ByKeyword(nn.Module):
    """Takes all tensors by position, as tracing needs, and passes on by keyword those that have a name."""

    def __init__(self, inner: nn.Module, names: Sequence[str | None]) -> None:
        super().__init__()
        self.inner, self.names = inner, list(names)

    def forward(self, *tensors: Tensor) -> Any:
        pairs = list(zip(self.names, tensors, strict=False))
        return self.inner(*(x for name, x in pairs if not name), **{name: x for name, x in pairs if name})


def build(config: CustomModel) -> Model:
    if config.root:
        add_import_folder(Path(config.root))
    if config.target:
        factory = import_target(config.target)
        module = factory if isinstance(factory, nn.Module) and not config.kwargs else factory(**config.kwargs)
    else:
        assert config.pickle is not None
        module = load_module(config.pickle)
    if not isinstance(module, nn.Module):
        raise TypeError(f"{config.target} must return a torch.nn.Module, and returned {type(module).__name__}.")
    sample_rate = config.sample_rate or (DEFAULT_SAMPLE_RATE if config.task == "separation" else None)
    sources = getattr(module, "sources", None)
    sources = list(map(str, sources)) if isinstance(sources, list | tuple) else None
    audio = None
    if sample_rate:
        audio = Audio(sample_rate, valid_length=getattr(module, "valid_length", None), sources=sources)
    names = [*(spec.name for spec in config.inputs), config.labels.name if config.labels else None]
    return Model(
        module,
        TASKS[config.task](config.loss, config.num_classes),
        config.inputs,
        audio=audio,
        labels=config.labels,
        output_key=config.output,
        adapter=partial(ByKeyword, names=names) if any(names) else None,
        facts={"weights": "factory"},
    )
