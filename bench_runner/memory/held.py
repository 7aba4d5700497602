"""The memory of all tensors that Python still refers to, which shows whether steps leave more and more behind."""

import gc

import torch
from torch import Tensor


def held_bytes() -> int:
    """Less single numbers, such as a list of losses, which change neither a step's time nor whether it fits."""
    sizes = {}
    for one in gc.get_objects():
        if type(one) in (Tensor, torch.nn.Parameter) and one.dim() and one.layout == torch.strided:
            storage = one.untyped_storage() if torch._C._has_storage(one) else None
            if storage is not None and storage.device.type != "meta":
                sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())
