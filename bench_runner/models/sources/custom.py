"""The user's own model."""

from torch import nn

from bench_runner.experiment.model_config import DEFAULT_SAMPLE_RATE, CustomModel
from bench_runner.models.model import Model
from bench_runner.models.tasks import TASKS
from bench_runner.models.user_code import import_target


def build(config: CustomModel) -> Model:
    factory = import_target(config.target)
    module = factory if isinstance(factory, nn.Module) and not config.kwargs else factory(**config.kwargs)
    if not isinstance(module, nn.Module):
        raise TypeError(f"{config.target} must return a torch.nn.Module, and returned {type(module).__name__}.")
    sample_rate = config.sample_rate or (DEFAULT_SAMPLE_RATE if config.task == "separation" else None)
    task = TASKS[config.task](config.loss, config.num_classes)
    return Model(module, task, config.shape, sample_rate=sample_rate)
