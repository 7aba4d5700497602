"""PyTorch's process-wide switches. Each context sets one, and puts it back at its end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

_ONEDNN = ("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_CUDA = ("cuda.matmul", "cudnn.conv", "cudnn.rnn")


def set_tf32(allowed: bool | None) -> None:
    """Allows or forbids TF32. None gives PyTorch's default, which allows it in cuDNN alone.

    Only this order undoes every spelling of the setting, and leaves the older flags readable.
    """
    backends: Any = torch.backends
    backends.fp32_precision = backends.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed is not False
    for name in _ONEDNN:
        attrgetter(name)(backends).fp32_precision = "none"


def fp32_precisions(device_type: str) -> dict[str, str]:
    """What fp32 means to each library of that device."""
    names = _ONEDNN if device_type == "cpu" else _CUDA
    return {name: attrgetter(name)(torch.backends).fp32_precision.replace("none", "ieee") for name in names}


def wanted_precisions(device_type: str, allowed: bool | None) -> list[str]:
    """What fp32 is to mean in matrix products, convolutions and RNNs."""
    if device_type == "cpu" or allowed is False:
        return ["ieee", "ieee", "ieee"]
    if allowed is None:
        return ["ieee", "tf32", "tf32"]
    return ["tf32", "tf32", "tf32"]


@cache
def _libraries(device_type: str) -> tuple[Any, ...]:
    names = _ONEDNN if device_type == "cpu" else _CUDA
    return attrgetter(*names)(torch.backends)


def has_tf32(device_type: str, allowed: bool | None) -> bool:
    """Whether TF32 is allowed or forbidden like this already."""
    found = [library.fp32_precision.replace("none", "ieee") for library in _libraries(device_type)]
    return found == wanted_precisions(device_type, allowed)


@contextmanager
def tf32(device_type: str, allowed: bool | None) -> Iterator[None]:
    """Allows or forbids TF32. On a CPU it keeps fp32 from being computed in bf16."""
    if has_tf32(device_type, allowed):
        yield
        return
    backends: Any = torch.backends
    holders = [backends, backends.cudnn, *(attrgetter(name)(backends) for name in (*_CUDA, *_ONEDNN))]
    before = [holder.fp32_precision for holder in holders]
    matmul = "highest"
    cudnn = True
    with suppress(RuntimeError):  # The older flags cannot be read once the newer ones contradict them.
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    set_tf32(allowed)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for holder, value in zip(holders, before, strict=True):
            if holder.fp32_precision != value:
                holder.fp32_precision = value


@contextmanager
def _switched(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> Iterator[None]:
    before = read()
    if before == value:
        yield
        return
    write(value)
    try:
        yield
    finally:
        write(before)


def attribute(holder: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return _switched(partial(getattr, holder, name), partial(setattr, holder, name), value)


def threads(count: int) -> AbstractContextManager[None]:
    return _switched(torch.get_num_threads, torch.set_num_threads, count)


def no_fused_attention() -> AbstractContextManager[None]:
    """Turns off the fast path of torch's transformer layers: one opaque operator, chosen by a mask's values."""
    return _switched(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False)


def no_jit_autocast() -> AbstractContextManager[None]:
    """Turns off TorchScript's autocast, since a trace has recorded the casts as operations already."""
    switch = torch._C._jit_set_autocast_mode

    def read() -> bool:
        before = switch(False)  # It can only be read by setting it.
        switch(before)
        return bool(before)

    return _switched(read, switch, False)


@cache
def uncompiled_istft() -> Callable[..., Any]:
    """torch.istft as a graph break. Compiling it stalls for minutes, as in HTDemucs."""
    istft = torch.istft
    return torch.compiler.disable(lambda *args, **kwargs: istft(*args, **kwargs))


def eager_istft() -> AbstractContextManager[None]:
    return attribute(torch, "istft", uncompiled_istft())
