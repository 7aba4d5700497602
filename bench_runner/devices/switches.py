"""PyTorch's process-wide settings, which research code often changes when it is imported."""

from typing import Any

import torch

from bench_runner.portable.switches import fp32_precisions


def read_switches(device_type: str) -> dict[str, Any]:
    """Those that an experiment sets and that matter on the device, by the name that a warning gives them."""
    values: dict[str, Any] = {"the number of threads": torch.get_num_threads()}
    values |= {f"the fp32 precision of {name}": own for name, own in fp32_precisions(device_type).items()}
    return values | ({} if device_type == "cpu" else {"cudnn.benchmark": torch.backends.cudnn.benchmark})


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    return ", ".join(f"{name} to {value}" for name, value in after.items() if value != before[name])
