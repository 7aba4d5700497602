"""PyTorch's process-wide settings, which research code often changes when it is imported."""

from operator import attrgetter
from typing import Any

import torch

_ONEDNN = ("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_FP32_PRECISIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", *_ONEDNN)


def set_tf32(allowed: bool | None) -> None:
    """None is PyTorch's own setting. Only this order undoes every spelling, and leaves the older flags readable."""
    backends: Any = torch.backends
    backends.fp32_precision = backends.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed is not False
    for name in _ONEDNN:
        attrgetter(name)(backends).fp32_precision = "none"


def read_switches(device_type: str) -> dict[str, Any]:
    """Those that an experiment sets and that matter on the device, by the name that a warning gives them."""
    values: dict[str, Any] = {"the number of threads": torch.get_num_threads()}
    for name in _FP32_PRECISIONS:
        if (name in _ONEDNN) == (device_type == "cpu"):
            precision = attrgetter(name)(torch.backends).fp32_precision
            values[f"the fp32 precision of {name}"] = "ieee" if precision == "none" else precision
    return values | ({} if device_type == "cpu" else {"cudnn.benchmark": torch.backends.cudnn.benchmark})


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    return ", ".join(f"{name} to {value}" for name, value in after.items() if value != before[name])
