"""Builds a model of Music-Source-Separation-Training, with MSST's own code."""

import importlib
import inspect
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.core import tree
from bench_runner.core.tree import Tree
from bench_runner.models.imports.user_code import prefer_checkout
from bench_runner.models.input_spec import audio
from bench_runner.models.model import Audio, Model
from bench_runner.models.tasks import Separation
from bench_runner.separation.msst.config_file import (
    MsstAudio,
    arguments_in,
    overlap_in,
    stem_names,
    to_msst_yaml,
    with_arguments,
)
from bench_runner.separation.msst.spec import MsstModel

_UNKNOWN_ARGUMENT = re.compile(r"(?P<class>\w+)\.__init__\(\) got an unexpected keyword argument '(?P<name>\w+)'")
_DROPS_STEM_AXIS = "b 1 s t -> b s t"
# The types whose needs no failed import shows.
_ALSO_NEEDS = {
    "swin_upernet": "It is written for transformers 4, and a checkout downloads its backbone. Run: "
    "pip install 'transformers<5' && hf download openmmlab/upernet-swin-large"
}


def build(config: MsstModel) -> Model:
    assert config.contents is not None
    contents = config.contents
    if config.kwargs:
        contents = with_arguments(contents, config.kwargs)
    module, warnings = _build_module(_import_factory(config.root), config, contents)
    if module is None:  # Older checkouts only print the error.
        raise ValueError(f"This checkout of MSST has no model.type={config.type}.")
    if getattr(module, "use_train_segment", False) and not config.checkpoint:
        module.use_train_segment = False  # as for the demucs package's HTDemucs
    _keep_stem_axis_for_loss(module)
    signal = MsstAudio.of(contents, config.config)
    separation = Audio(
        signal.sample_rate,
        stems=signal.stems,
        hop=signal.hop,
        is_centred=False,
        sources=stem_names(contents),
        joining="mean" if config.type == "htdemucs" else "fades",
        normalises=tree.get(contents, "inference.normalize") is True,
        overlap=overlap_in(contents),
    )
    task = Separation(config.loss)
    return Model(module, task, audio(signal.channels), audio=separation, facts={"warnings": warnings})


def _build_module(get_model: Callable[[str, str], Any], config: MsstModel, contents: Tree) -> tuple[Any, list[str]]:
    """The module that MSST builds, and warnings.

    Some of MSST's own files have arguments that its classes have lost. Those that are switched off are left out.
    """
    # MSST sees only our own rewrite of the file, which has no tag but the tuple's.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(to_msst_yaml(contents))
        file.flush()
        try:
            return get_model(config.type, file.name)[0], []
        except Exception as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                raise error.__cause__ from None  # The package says to install its extra, which would replace torch.
            cause = " ".join(str(error).replace(file.name, config.config).split())
            unknown = _UNKNOWN_ARGUMENT.search(cause)
            if not unknown or unknown["name"] not in arguments_in(contents):
                if config.type in _ALSO_NEEDS:
                    cause = f"{_ALSO_NEEDS[config.type]}. The cause: {cause}"
                raise ValueError(f"MSST cannot build {config.type}: {cause}") from error
    name = unknown["name"]
    problem = f"This MSST's {unknown['class']} has no argument {name}"
    without_argument = tree.copy(contents)
    value = arguments_in(without_argument).pop(name)
    if value not in (None, False):
        raise ValueError(
            f"{problem}. To build it without, add +model.kwargs.{name}=null. "
            "For a checkout or fork that has it, set model.root."
        )
    module, warnings = _build_module(get_model, config, without_argument)
    return module, [f"{problem}. It is switched off, so it was left out.", *warnings]


def _keep_stem_axis_for_loss(module: nn.Module) -> None:
    """Lets a roformer with one stem run its own loss.

    It drops the axis of stems before the loss, while MSST's data keeps that axis. The loss then fails, or in older
    code compares each item of a batch with all others. So the axis is dropped after `forward` instead.
    """
    forward = inspect.unwrap(type(module).forward)
    if _DROPS_STEM_AXIS not in forward.__code__.co_consts or "rearrange" not in forward.__globals__:
        return
    rearrange = forward.__globals__["rearrange"]

    def keeping_axis(tensor: Any, pattern: str, **sizes: int) -> Any:
        if pattern == _DROPS_STEM_AXIS:
            return tensor
        return rearrange(tensor, pattern, **sizes)

    forward.__globals__["rearrange"] = keeping_axis
    module.register_forward_hook(_drop_stem_axis)


def _drop_stem_axis(module: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, Tensor) and output.dim() == 4:
        return output.squeeze(1)
    return output


def _import_factory(root: str | None) -> Callable[[str, str], Any]:
    """MSST's `get_model_from_config`, from the package or from a checkout of any of its layouts."""
    module = "msst.utils.settings"
    if root and Path(root, "msst", "utils").is_dir():
        prefer_checkout(Path(root), "msst")
    elif root:
        prefer_checkout(Path(root), "utils")
        module = "utils.settings" if Path(root, "utils", "settings.py").exists() else "utils"
    return importlib.import_module(module).get_model_from_config
