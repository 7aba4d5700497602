"""Loads a recorded module, and makes it as a model source would have built it."""

import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from bench_runner.portable.arguments import CallForm

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_ABOVE_ANY_HOOK = 2**32
_MOST_GPUS = 128  # that torch can number


class SavedModule(NamedTuple):
    module: nn.Module
    form: CallForm  # of its calls
    imports: dict[str, ModuleType]  # the user's modules that its functions import when they run


def load_saved(path: Path) -> SavedModule:
    """Returns the module as the script held it, on the GPU if it was there and this machine has one."""
    saved = SavedModule(*torch.load(path, map_location=places_on_this_machine(), weights_only=False))
    sys.modules.update(saved.imports)
    # A hook is stored under its handle's number, which a new handle must not take.
    RemovableHandle.next_id = max(RemovableHandle.next_id, _ABOVE_ANY_HOOK)
    return saved


def places_on_this_machine() -> dict[str, str]:
    """Returns where each GPU's tensors go. They stay on a GPU, since `to` moves no tensor in a plain attribute."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {f"cuda:{index}": device for index in range(_MOST_GPUS)}


def remove_users_hooks(module: nn.Module) -> bool:
    """Removes the hooks on the module itself, and returns whether it had any. Those of weight_norm stay."""
    had_any = False
    for kind in _HOOKS:
        hooks = getattr(module, kind)
        for number, hook in list(hooks.items()):
            if not str(getattr(hook, "__module__", "")).startswith("torch.nn.utils"):
                del hooks[number]
                had_any = True
    return had_any


def undo_channels_last(module: nn.Module) -> None:
    """Gives the weights the default layout, since channels_last is a setting of the experiment."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dim() == 4 and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            is_channels_last = tensor.is_contiguous(memory_format=torch.channels_last)
            if is_channels_last:
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
