"""What a module holds from one call to the next: parameters, buffers and plain attributes."""

import copy
import hashlib
import random
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from bench_runner.portable.arguments import CallForm
from bench_runner.portable.outputs import dense

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold its memory, with the values last."""
    if tensor.is_nested:
        return [tensor.values()]
    return [getattr(tensor, part)() for part in _SPARSE_PARTS.get(tensor.layout, ())] or [tensor]


def stored_bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in stored_parts(tensor))


def values_of(tensor: Tensor) -> Tensor:
    """A view of its stored values, for changing them in place."""
    return stored_parts(tensor.detach())[-1]


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | attributes


def describe_structure(module: nn.Module) -> list[Any]:
    """Its layers' classes and plain attributes, and its tensors' shapes: what shapes a graph, but for the values."""
    layers = [
        (path, type(layer).__qualname__, {name: x for name, x in vars(layer).items() if _is_plain(x)})
        for path, layer in module.named_modules()
    ]
    tensors = [(name, x) for name, x in held_tensors(module).items() if not (x.is_nested or nn.parameter.is_lazy(x))]
    return [layers, [(name, x.dtype, x.shape) for name, x in tensors]]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, CallForm | bool | int | float | str | None)


def load_tensors(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Takes on the values that `held_tensors` gave for another copy of the module."""
    for name, tensor in held_tensors(module).items():
        if name in saved and not tensor.is_nested and saved[name].shape == tensor.shape:
            _assign(tensor, saved[name])


def _assign(tensor: Tensor, value: Tensor) -> None:
    if tensor.layout != torch.strided:
        with torch.no_grad():
            tensor.copy_(value)
    elif not torch.equal(tensor, value.to(tensor.device)):  # A constant may be an expanded view, which takes no writes.
        tensor.data.copy_(value)


@contextmanager
def state_kept(module: nn.Module) -> Iterator[None]:
    """Undoes what calls within it do to the module's buffers and attributes."""
    restore = save_state(module)
    try:
        yield
    finally:
        restore()


def save_state(module: nn.Module) -> Callable[[], None]:
    """Returns the function that restores it."""
    attributes = [
        (vars(layer), {name: (value, _contents(value)) for name, value in vars(layer).items()})
        for layer in module.modules()
    ]
    weights = set(map(id, module.parameters()))
    tensors = [
        (tensor, tensor.detach().to("cpu", copy=True))
        for tensor in held_tensors(module).values()
        if id(tensor) not in weights and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    ]

    def restore() -> None:
        for now, before in attributes:
            now.clear()
            for name, (value, contents) in before.items():
                now[name] = value
                if type(value) is list:
                    value[:] = contents
                elif contents is not None:
                    value.clear()
                    value.update(contents)
        for tensor, value in tensors:
            if tensor.shape == value.shape:
                _assign(tensor, value)

    return restore


def _contents(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict) else None


def bytes_of(tensor: Tensor) -> Any:
    flat = dense(tensor.detach()).cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.view(torch.uint8).numpy() if len(flat) > 1 else repr(flat.tolist()).encode()


def digests_of_parameters(module: nn.Module) -> dict[str, tuple[str, int]]:
    """Each with its number of values. A lazy layer's have yet to be drawn, so their digests never match."""
    return {
        name: (secrets.token_hex(), 1)
        if nn.parameter.is_lazy(x)
        else (hashlib.sha256(bytes_of(x)).hexdigest(), x.numel())
        for name, x in module.named_parameters()
        if not x.is_meta
    }


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    # For each kind of device that is not there, `torch.manual_seed` would save a traceback.
    (torch.manual_seed if torch.accelerator.current_accelerator() else torch.default_generator.manual_seed)(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


def uncounted_copy(x: Tensor) -> Tensor:
    """In memory that numpy owns, so that no peak counts it."""
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    memory = torch.from_numpy(numpy.empty(x.numel() * x.element_size(), numpy.uint8))
    return memory.view(x.dtype).view(x.shape).copy_(x.detach())
