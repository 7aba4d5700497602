"""Describes the machine and the libraries, as a worker sees them."""

import os
import platform
import socket
from importlib import metadata

import torch

import bench_runner
from bench_runner.config.registry import REGISTRIES
from bench_runner.core.columns import Figures
from bench_runner.core.extras import EXTRA_OF_MODULE
from bench_runner.devices.cpu import cpu_name
from bench_runner.devices.device import back_end
from bench_runner.devices.spec import ACCELERATORS
from bench_runner.devices.threads import usable_cores
from bench_runner.protocol import Accelerators
from bench_runner.store.scheduler import current_job_id


def describe_environment() -> Figures:
    """The columns that describe the machine, the libraries and the SLURM job."""
    versions = {}
    for library in ("numpy", "triton", *EXTRA_OF_MODULE):
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    plugins = (plugin for registry in REGISTRIES.values() for plugin in registry.outside())
    versions |= {str(plugin.package): str(plugin.version) for plugin in plugins}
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
        **_describe_job(),
    }


def _cudnn_version() -> int | None:
    try:
        if torch.cuda.is_available():
            return torch.backends.cudnn.version()
        return None
    except Exception:  # It does not suit this torch or one of the cards, which need not stop a run that does without.
        return None


def _describe_job() -> Figures:
    if not current_job_id():
        return {}
    return {
        "slurm_job_id": current_job_id(),
        "slurm_node": os.environ.get("SLURMD_NODENAME"),
        "slurm_nodes": os.environ.get("SLURM_JOB_NODELIST"),
        "slurm_gpus": os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"),
        "slurm_partition": os.environ.get("SLURM_JOB_PARTITION"),
        "slurm_restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    }


def find_accelerators() -> Accelerators:
    """The GPUs of the first kind that has any. Without any, the first kind's reason for that."""
    by_kind = [back_end(kind).find() for kind in ACCELERATORS]
    return next((accelerators for accelerators in by_kind if accelerators["cards"]), by_kind[0])
