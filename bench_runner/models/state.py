"""The state that lasts from one call of a module to the next: its tensors, its attributes and the random generators."""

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
    """The plain tensors that hold a dense, sparse or nested tensor's memory. The one with the values comes last."""
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.layout in _SPARSE_PARTS:
        return [getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout]]
    return [tensor]


def stored_bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in stored_parts(tensor))


def values_of(tensor: Tensor) -> Tensor:
    """A view of a tensor's stored values, for changing them in place."""
    return stored_parts(tensor.detach())[-1]


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters, buffers and tensors in plain attributes, by their dotted names."""
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | attributes


def describe_structure(module: nn.Module) -> list[Any]:
    """What shapes a module's graph: its layers' classes and plain attributes, and its tensors' types and shapes."""
    layers = []
    for path, layer in module.named_modules():
        attributes = {name: value for name, value in vars(layer).items() if _is_plain(value)}
        layers.append((path, type(layer).__qualname__, attributes))
    tensors = [
        (name, tensor.dtype, tensor.shape)
        for name, tensor in held_tensors(module).items()
        if not (tensor.is_nested or nn.parameter.is_lazy(tensor))
    ]
    return [layers, tensors]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, CallForm | bool | int | float | str | None)


def load_tensors(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Gives a module the values that `held_tensors` returned for another copy of it."""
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
    """Undoes, on exit, what calls have done to the module's buffers and attributes."""
    restore = save_state(module)
    try:
        yield
    finally:
        restore()


def save_state(module: nn.Module) -> Callable[[], None]:
    """Saves a module's buffers and attributes, but not its parameters. Returns the function that restores them."""
    saved_attributes = []
    for layer in module.modules():
        saved = {name: (value, _copy_of_container(value)) for name, value in vars(layer).items()}
        saved_attributes.append((vars(layer), saved))
    parameter_ids = set(map(id, module.parameters()))
    saved_tensors = []
    for tensor in held_tensors(module).values():
        is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
        if is_dense and id(tensor) not in parameter_ids:
            saved_tensors.append((tensor, tensor.detach().to("cpu", copy=True)))

    def restore() -> None:
        for attributes, saved in saved_attributes:
            attributes.clear()
            for name, (value, contents) in saved.items():
                attributes[name] = value
                if type(value) is list:
                    value[:] = contents
                elif contents is not None:
                    value.clear()
                    value.update(contents)
        for tensor, values in saved_tensors:
            if tensor.shape == values.shape:
                _assign(tensor, values)

    return restore


def _copy_of_container(value: Any) -> Any:
    """A shallow copy of a list or a dict, which a call may change in place. None for any other value."""
    if type(value) in (list, dict):
        return copy.copy(value)
    return None


def bytes_of(tensor: Tensor) -> Any:
    """A buffer with a tensor's values, for hashing."""
    flat = dense(tensor.detach()).cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    if len(flat) > 1:
        return flat.view(torch.uint8).numpy()
    return repr(flat.tolist()).encode()


def digests_of_parameters(module: nn.Module) -> dict[str, tuple[str, int]]:
    """The hash and the number of values of each parameter."""
    digests = {}
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            continue
        if nn.parameter.is_lazy(parameter):
            digests[name] = (secrets.token_hex(), 1)  # Its values have yet to be drawn, so it matches no other.
        else:
            digests[name] = (hashlib.sha256(bytes_of(parameter)).hexdigest(), parameter.numel())
    return digests


def seed_everything(seed: int) -> None:
    """Seeds the global generators of Python, numpy and torch."""
    random.seed(seed)
    numpy.random.seed(seed)
    if torch.accelerator.current_accelerator():
        torch.manual_seed(seed)
    else:  # For each kind of device that is not there, `torch.manual_seed` would save a traceback.
        torch.default_generator.manual_seed(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restores, on exit, the global generators of Python, numpy and torch."""
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        yield
    random.setstate(python_state)
    numpy.random.set_state(numpy_state)


def uncounted_copy(x: Tensor) -> Tensor:
    """A copy on the CPU in memory that numpy owns, so that no peak counts it."""
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    memory = torch.from_numpy(numpy.empty(x.numel() * x.element_size(), numpy.uint8))
    return memory.view(x.dtype).view(x.shape).copy_(x.detach())
