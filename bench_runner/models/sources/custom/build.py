"""The user's own model."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.config.checkpoint_file import program_kind
from bench_runner.core.errors import nearest
from bench_runner.core.targets import is_saved_file
from bench_runner.models.checkpoints.programs import ExportedModule, load_exported, load_saved
from bench_runner.models.examples.saved import SavedExample, example_of
from bench_runner.models.lightning_step import is_lightning
from bench_runner.models.model import Audio, Model
from bench_runner.models.pickled import load_module
from bench_runner.models.sources.custom.spec import CustomModel
from bench_runner.models.spec import DEFAULT_SAMPLE_RATE, LOSSES, UsersModel
from bench_runner.models.tasks import TASKS
from bench_runner.models.user_code import add_import_folder, import_target
from bench_runner.portable.arguments import Called, CallForm, function_of


def build(config: CustomModel) -> Model:
    if config.root:
        add_import_folder(Path(config.root))
    if config.target is None:
        assert config.pickle is not None
        return model_of(load_module(config.pickle), config, config.pickle)
    if is_saved_file(config.target):
        return _from_file(Path(config.target), config)
    factory = import_target(config.target)
    module = factory if isinstance(factory, nn.Module) and not config.kwargs else factory(**config.kwargs)
    return model_of(module, config, config.target)


def _from_file(path: Path, config: CustomModel) -> Model:
    if program_kind(path) != "exported":
        model = model_of(load_saved(path, config.trust_checkpoint), config, str(path))
    else:
        program = load_exported(path, config.trust_checkpoint)
        model = model_of(ExportedModule(program), config, str(path))
        if config.saved_example == "target":
            model = replace(model, example=SavedExample(example_of(program, path)))
    return replace(model, facts=model.facts | {"weights": "factory" if config.checkpoint else "checkpoint"})


def model_of(module: Any, config: UsersModel, origin: str) -> Model:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{origin} must return a torch.nn.Module, and returned {type(module).__name__}.")
    _check_method(module, config.method)
    sample_rate = config.sample_rate or (DEFAULT_SAMPLE_RATE if config.task == "separation" else None)
    sources = getattr(module, "sources", None)
    sources = list(map(str, sources)) if isinstance(sources, list | tuple) else None
    audio = None
    if sample_rate:
        audio = Audio(sample_rate, valid_length=getattr(module, "valid_length", None), sources=sources)
    names = [*(spec.name for spec in config.inputs), config.labels.name if config.labels else None]
    needs_adapter = (any(names) or config.method) and not config.makes_own_input
    return Model(
        module,
        TASKS[config.task](config.loss, config.num_classes),
        config.inputs,
        audio=audio,
        labels=config.labels,
        output_key=config.output,
        adapter=partial(Called, form=CallForm.of_tensors(names), method=config.method) if needs_adapter else None,
        facts={"weights": "factory"},
        method=config.method,
        step="training_step" if _brings_its_step(module, config) else None,
    )


def _check_method(module: nn.Module, method: str | None) -> None:
    try:
        method and function_of(module, method)
    except AttributeError:
        own = [name for name in dir(module) if name[0] != "_" and not hasattr(nn.Module, name)]
        raise AttributeError(f"{type(module).__name__} has no method {method}. {nearest(str(method), own)}") from None


def _brings_its_step(module: nn.Module, config: UsersModel) -> bool:
    """A target with made-up inputs keeps our step if that can run, since stored signatures of it stand for that."""
    if not is_lightning(module, "training_step") or config.loss not in (None, LOSSES[config.task][0]):
        return False
    return config.makes_own_input or not isinstance(config, CustomModel) or not is_lightning(module, "forward")
