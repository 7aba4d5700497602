"""Counts the memory of all tensors that Python still refers to, which shows whether steps leave more behind."""

import gc

import torch
from torch import Tensor


def held_bytes() -> int:
    """Returns the bytes of the live tensors.

    Single numbers, such as a list of losses, are left out. They change neither a step's time nor whether it fits.
    """
    sizes = {}
    for tensor in gc.get_objects():
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            continue
        if tensor.dim() and tensor.layout == torch.strided and torch._C._has_storage(tensor):
            storage = tensor.untyped_storage()
            if storage.device.type != "meta":
                sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())
