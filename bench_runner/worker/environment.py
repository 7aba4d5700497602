"""Describes the machine and the libraries, as a worker sees them."""

import os
import platform
import socket
import warnings
from importlib import metadata
from typing import Any

import torch

import bench_runner
from bench_runner.extras import EXTRA_OF_MODULE
from bench_runner.measure.cpu import cpu_name
from bench_runner.measure.nvml import Card
from bench_runner.measure.threads import usable_cores
from bench_runner.scheduler import own_job_id


def describe_environment() -> dict[str, Any]:
    versions = {}
    for library in ("numpy", "triton", *EXTRA_OF_MODULE):
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return {
        "hostname": socket.gethostname(),
        "cpu_name": cpu_name(),
        "cpu_count": usable_cores(),
        "platform": platform.platform(),
        "python_version": platform.python_version(),
        "torch_version": str(torch.__version__),
        "cuda_version": torch.version.cuda,
        "cudnn_version": _cudnn_version(),
        "bench_runner_version": bench_runner.__version__,
        "libraries": versions,
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        **(_describe_job() if own_job_id() else {}),
    }


def _cudnn_version() -> int | None:
    try:
        return torch.backends.cudnn.version() if torch.cuda.is_available() else None
    except Exception:  # It does not suit this torch or one of the cards, which need not stop a run that does without.
        return None


def _describe_job() -> dict[str, Any]:
    return {
        "slurm_job_id": own_job_id(),
        "slurm_node": os.environ.get("SLURMD_NODENAME"),
        "slurm_nodes": os.environ.get("SLURM_JOB_NODELIST"),
        "slurm_gpus": os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"),
        "slurm_partition": os.environ.get("SLURM_JOB_PARTITION"),
        "slurm_restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    }


def find_gpus(api: Any = torch.cuda) -> dict[str, Any]:
    """The columns of each GPU that torch can use, and why there is none if so.

    It makes no CUDA context, which a full or exclusive card would refuse.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if is_available := api.is_available():
            api.init()  # Until then the count is NVML's, which can differ from CUDA's.
        cards = [_describe_gpu(api, index) for index in range(api.device_count() if is_available else 0)]
    if not torch.backends.cuda.is_built():
        reason = f"torch {torch.__version__} is a build without CUDA"
    else:
        reason = str(caught[0].message).splitlines()[0] if caught else "torch sees no GPU"
    return {"cards": cards, "reason": None if cards else reason}


def _describe_gpu(api: Any, index: int) -> dict[str, Any]:
    properties = api.get_device_properties(index)
    return {
        "device": f"cuda:{index}",
        "device_name": properties.name,
        "device_uuid": str(properties.uuid),
        "device_memory_bytes": properties.total_memory,
        "driver_version": Card(str(properties.uuid)).driver_version(),
    }
