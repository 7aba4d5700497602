"""A model of Music-Source-Separation-Training, built by MSST's own code."""

import importlib
import inspect
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.core import tree
from bench_runner.core.tree import Tree
from bench_runner.models.input_spec import audio
from bench_runner.models.model import Audio, Model
from bench_runner.models.tasks import Separation
from bench_runner.models.user_code import prefer_checkout
from bench_runner.separation.msst.config_file import (
    TUPLE,
    MsstAudio,
    arguments_in,
    overlap_in,
    to_msst_yaml,
    with_arguments,
)
from bench_runner.separation.msst.spec import MsstModel

_REFUSED = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'")
_DROPS_STEM_AXIS = "b 1 s t -> b s t"
# The types whose needs no failed import shows.
_ALSO_NEEDS = {
    "swin_upernet": "It is written for transformers 4, and a checkout downloads its backbone. Run: "
    "pip install 'transformers<5' && hf download openmmlab/upernet-swin-large"
}


def build(config: MsstModel) -> Model:
    assert config.contents is not None
    contents = with_arguments(config.contents, config.kwargs) if config.kwargs else config.contents
    module, warnings = _module(_entry_point(config.root), config, contents)
    if module is None:  # Older checkouts only print the error.
        raise ValueError(f"This checkout of MSST has no model.type={config.type}.")
    if getattr(module, "use_train_segment", False) and not config.checkpoint:
        module.use_train_segment = False  # as for the demucs package's HTDemucs
    _keep_stem_axis_for_loss(module)
    own = MsstAudio.of(contents, config.config)
    signal = Audio(own.sample_rate, own.stems, own.hop, is_centred=False, sources=_sources(contents["training"]))
    signal = replace(signal, joining="mean" if config.type == "htdemucs" else "fades", overlap=overlap_in(contents))
    signal = replace(signal, normalises=tree.get(contents, "inference.normalize") is True)
    return Model(module, Separation(config.loss), audio(own.channels), audio=signal, facts={"warnings": warnings})


def _module(get_model: Callable[[str, str], Any], config: MsstModel, contents: Tree) -> tuple[Any, list[str]]:
    """Some of MSST's own files have arguments that its classes have lost. Those that are switched off are left out."""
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
            refused = _REFUSED.search(cause)
            if not refused or refused[2] not in arguments_in(contents):
                advice = f"{_ALSO_NEEDS[config.type]}. The cause: " if config.type in _ALSO_NEEDS else ""
                raise ValueError(f"MSST cannot build {config.type}: {advice}{cause}") from error
    name, rest = refused[2], tree.copy(contents)
    problem = f"This MSST's {refused[1]} has no argument {name}"
    if arguments_in(rest).pop(name) not in (None, False):
        raise ValueError(
            f"{problem}. To build it without, add +model.kwargs.{name}=null. "
            "For a checkout or fork that has it, set model.root."
        )
    module, warnings = _module(get_model, config, rest)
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
        return tensor if pattern == _DROPS_STEM_AXIS else rearrange(tensor, pattern, **sizes)

    forward.__globals__["rearrange"] = keeping_axis
    module.register_forward_hook(_drop_stem_axis)


def _drop_stem_axis(module: nn.Module, inputs: Any, output: Any) -> Any:
    return output.squeeze(1) if isinstance(output, Tensor) and output.dim() == 4 else output


def _sources(training: Any) -> list[str] | None:
    listed = training.get("instruments")
    names = [training["target_instrument"]] if training.get("target_instrument") else listed
    return list(map(str, names[TUPLE] if isinstance(names, dict) else names)) if names else None


def _entry_point(root: str | None) -> Any:
    name = "msst.utils.settings"
    if root and Path(root, "msst", "utils").is_dir():
        prefer_checkout(Path(root), "msst")
    elif root:
        prefer_checkout(Path(root), "utils")
        name = "utils.settings" if Path(root, "utils", "settings.py").exists() else "utils"
    return importlib.import_module(name).get_model_from_config
