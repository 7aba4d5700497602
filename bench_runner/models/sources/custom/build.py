"""Builds the user's own model, from a function, a class or a saved file."""

from collections.abc import Callable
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
from bench_runner.models.imports.user_code import add_import_folder, import_target
from bench_runner.models.model import Audio, Model
from bench_runner.models.pickled import load_module
from bench_runner.models.sources.custom.spec import CustomModel
from bench_runner.models.spec import DEFAULT_SAMPLE_RATE, LOSSES, UsersModel
from bench_runner.models.tasks import TASKS
from bench_runner.models.training.lightning_step import is_lightning
from bench_runner.portable.arguments import Called, CallForm, function_of


def build(config: CustomModel) -> Model:
    if config.root:
        add_import_folder(Path(config.root))
    if config.target is None:
        assert config.pickle is not None
        return model_of(load_module(config.pickle), config, config.pickle)
    if is_saved_file(config.target):
        return _from_file(Path(config.target), config)
    target = import_target(config.target)
    if isinstance(target, nn.Module) and not config.kwargs:
        return model_of(target, config, config.target)
    return model_of(target(**config.kwargs), config, config.target)


def _from_file(path: Path, config: CustomModel) -> Model:
    """The model in a TorchScript file, an exported program or a pickle."""
    if program_kind(path) == "exported":
        program = load_exported(path, config.trust_checkpoint)
        model = model_of(ExportedModule(program), config, str(path))
        if config.saved_example == "target":
            model = replace(model, example=SavedExample(example_of(program, path)))
    else:
        model = model_of(load_saved(path, config.trust_checkpoint), config, str(path))
    # The file is its own checkpoint, unless another one has yet to be loaded.
    weights = "factory" if config.checkpoint else "checkpoint"
    return replace(model, facts=model.facts | {"weights": weights})


def model_of(module: Any, config: UsersModel, origin: str) -> Model:
    """The `Model` for a module of the user's. `origin` says where the module came from, for messages."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{origin} must return a torch.nn.Module, and returned {type(module).__name__}.")
    if config.method:
        _check_method(module, config.method)
    return Model(
        module,
        TASKS[config.task](config.loss, config.num_classes),
        config.inputs,
        audio=_audio(module, config),
        labels=config.labels,
        output_key=config.output,
        adapter=_adapter(config),
        facts={"weights": "factory"},
        method=config.method,
        step="training_step" if _uses_lightning_step(module, config) else None,
    )


def _check_method(module: nn.Module, method: str) -> None:
    try:
        function_of(module, method)
    except AttributeError:
        defined = [name for name in dir(module) if not name.startswith("_") and not hasattr(nn.Module, name)]
        raise AttributeError(f"{type(module).__name__} has no method {method}. {nearest(method, defined)}") from None


def _audio(module: nn.Module, config: UsersModel) -> Audio | None:
    """What is known of an audio model. Its attributes `sources` and `valid_length` mean what they do in Demucs."""
    if not config.sample_rate and config.task != "separation":
        return None
    sources = getattr(module, "sources", None)
    return Audio(
        config.sample_rate or DEFAULT_SAMPLE_RATE,
        valid_length=getattr(module, "valid_length", None),
        sources=list(map(str, sources)) if isinstance(sources, list | tuple) else None,
    )


def _adapter(config: UsersModel) -> Callable[[nn.Module], nn.Module] | None:
    """The wrapper that passes synthetic inputs by keyword, or to another method than `forward`, if one is needed."""
    names = [spec.name for spec in config.inputs]
    names.append(config.labels.name if config.labels else None)
    if config.makes_own_input or not (any(names) or config.method):
        return None
    return partial(Called, form=CallForm.of_tensors(names), method=config.method)


def _uses_lightning_step(module: nn.Module, config: UsersModel) -> bool:
    """Whether training runs the module's `training_step` without being told to."""
    if not is_lightning(module, "training_step") or config.loss not in (None, LOSSES[config.task][0]):
        return False
    # A target with synthetic inputs keeps our step if that can run, since its stored signatures stand for that.
    keeps_default_step = (
        isinstance(config, CustomModel) and not config.makes_own_input and is_lightning(module, "forward")
    )
    return not keeps_default_step
