"""PyTorch's process-wide settings, which research code often changes when it is imported."""

from typing import Any

import torch

from bench_runner.portable.switches import fp32_precisions


def read_switches(device_type: str) -> dict[str, Any]:
    """Returns the switches that an experiment sets and that matter on the device, by their names in a warning."""
    switches: dict[str, Any] = {"the number of threads": torch.get_num_threads()}
    for name, precision in fp32_precisions(device_type).items():
        switches[f"the fp32 precision of {name}"] = precision
    if device_type != "cpu":
        switches["cudnn.benchmark"] = torch.backends.cudnn.benchmark
    return switches


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Returns the changes between two readings, such as `the number of threads to 1`, or an empty text."""
    return ", ".join(f"{name} to {value}" for name, value in after.items() if value != before[name])
