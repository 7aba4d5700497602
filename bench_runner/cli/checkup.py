"""Looks this machine over: what is there, what is wrong, and what to do about it."""

import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench_runner.backends.compile.switches import compile_switched_off_by
from bench_runner.config.config import Config
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.config.registry import REGISTRIES, BrokenPlugin
from bench_runner.core import extras, units
from bench_runner.core.columns import Figures
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.devices.nvml import Card
from bench_runner.devices.spec import CPU
from bench_runner.protocol import Requests
from bench_runner.run.free_gpus import avoiding_busy_gpus
from bench_runner.run.machine import Devices
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.store import scheduler
from bench_runner.timing.pairing import measure_pairs

_NOISE_MODEL = ["model=waveunet", "model.width=8", "model.depth=3", "chunk_size=8192", "threads=1", "timing.budget_s=5"]
_QUIET_DRIFT, _QUIET_PAIRS = 0.1, 0.02


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    fix: str | None = None
    is_fatal: bool = False


def check_up(store_root: Path, note: Callable[[str], None]) -> Iterator[Finding]:
    with WorkerPool() as pool:
        try:
            devices = Devices(pool)
            machine = devices.describe("cpu")
        except BenchError as error:
            yield Finding("torch", str(error), "Install torch 2.9 or later into this Python.", is_fatal=True)
            return
        names = ("bench_runner", "python", "torch", "cuda", "cudnn")
        yield Finding("versions", ", ".join(f"{n} {machine[f'{n}_version']}" for n in names if machine[f"{n}_version"]))
        yield Finding("cpu", f"{machine['cpu_name']}, {units.counted(machine['cpu_count'], 'usable core')}")
        try:
            yield from _gpus(devices, machine)
            wanted = "auto"
        except UsageError as error:
            yield Finding(
                "gpu", str(error), "Check each with nvidia-smi, and hide a bad one with CUDA_VISIBLE_DEVICES."
            )
            wanted = "cpu"
        yield _compiler()
        yield _slurm()
        yield from _extras(pool, machine["libraries"])
        yield from _plugins(pool)
        yield _store(store_root)
        config = plan_sweep([*_NOISE_MODEL, f"device={wanted}"]).config
        with (
            avoiding_busy_gpus(devices, [config], note) as devices,
            devices.reserved([device := devices.resolve(wanted)], note),
        ):
            yield from _noise(devices.pool, config, device)


def _gpus(devices: Devices, machine: Figures) -> Iterator[Finding]:
    if not devices.gpus:
        fix = "nvidia-smi is here, so check CUDA_VISIBLE_DEVICES, and install a CUDA build of torch for this driver."
        yield Finding("gpu", f"none: {devices.why_no_gpu}", fix if shutil.which("nvidia-smi") else None)
        return
    for gpu in devices.gpus:
        memory = units.size(gpu["device_memory_bytes"])
        text = f"{gpu['device']} {gpu['device_name']}, {memory}, driver {gpu['driver_version']}"
        yield Finding(
            "gpu", text, None if gpu["driver_version"] else "NVML does not answer, so context memory will be null."
        )
        if cause := Card(gpu["device_uuid"]).why_busy():
            yield Finding("gpu", f"{gpu['device']} is busy: {cause}", "Wait for it, or use another.")
    if not machine["cudnn_version"]:
        yield Finding(
            "cudnn",
            "torch finds none that suits it and these GPUs",
            'For the cause, run: python -c "import torch; torch.backends.cudnn.version()"',
        )
    yield _cuda_toolkit()


def _cuda_toolkit() -> Finding:
    """Looks where torch.utils.cpp_extension does."""
    nvcc = shutil.which("nvcc")
    guess = Path(nvcc).parents[1] if nvcc else Path("/usr/local/cuda")
    home = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or guess)
    if os.access(home / "include/cuda.h", os.R_OK):
        return Finding("cuda toolkit", str(home))
    return Finding(
        "cuda toolkit",
        f"none in {home}",
        "aot on a GPU needs its headers: install it, and set CUDA_HOME to its folder.",
    )


def _compiler() -> Finding:
    if switches := compile_switched_off_by():
        return Finding("compiler", f"{switches[0]}=1 turns torch.compile off", f"Unset {switches[0]}.")
    found = shutil.which(os.environ["CXX"]) if "CXX" in os.environ else shutil.which("g++") or shutil.which("clang++")
    return Finding(
        "compiler", found or "no C++ compiler", None if found else "compile and aot need one: install g++, or set CXX."
    )


def _slurm() -> Finding:
    if not shutil.which("sinfo"):
        return Finding("slurm", "not installed")
    try:
        names = ", ".join(partition.name for partition in scheduler.partitions())
        return Finding("slurm", f"partitions: {names}; arrays of up to {scheduler.cluster().most_array_tasks} jobs")
    except scheduler.NoAnswer as error:
        return Finding("slurm", f"installed, but {error}", "Check SLURM_CONF, or try a login node.")


def _extras(pool: WorkerPool, versions: dict[str, str]) -> Iterator[Finding]:
    for module in extras.EXTRA_OF_MODULE:
        if not extras.is_installed(module):
            yield Finding(module, f"not installed. If you need it: {extras.install_command(module)}")
            continue
        try:
            with pool.client() as worker:
                worker.call(Requests.imports, module)
            yield Finding(module, versions.get(module, "installed"))
        except WorkerFailed as failure:
            yield Finding(module, f"does not import: {failure}", "Install a version that is built for this torch.")


def _plugins(pool: WorkerPool) -> Iterator[Finding]:
    for registry in REGISTRIES.values():
        for plugin in registry.outside():
            text = f"{registry.section}={plugin.name}, of {plugin.package} {plugin.version}"
            try:
                spec = registry.load(plugin)
                with pool.client() as worker:
                    worker.call(Requests.imports, spec.implementation.partition(":")[0])
                yield Finding("plug-in", text)
            except BrokenPlugin as error:
                yield Finding("plug-in", text, str(error))
            except WorkerFailed as failure:
                yield Finding("plug-in", text, f"Its implementation does not import: {failure}")


def _store(root: Path) -> Finding:
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding("store", f"{root} cannot be written", "Choose another with output_dir=DIR.", is_fatal=True)
    free = shutil.disk_usage(existing).free
    return Finding("store", f"{root}, {units.size(free)} free", "Free some space." if free < 2**28 else None)


def _noise(pool: WorkerPool, config: Config, device: str) -> Iterator[Finding]:
    """Compares a small model with itself, so that every difference is the machine's."""
    site = RunContext(pool, device, Path(os.devnull), Deadline(300))
    try:
        with WorkerFactory(config, "inference", site) as subject:
            pairing = measure_pairs(subject, subject, config.timing)
    except WorkerFailed as failure:
        fix = "Reinstall torch." if device == CPU.name else "Free the GPU if it is busy, or else reinstall torch."
        yield Finding("noise", f"a small model does not run on {device}: {failure}", fix, is_fatal=True)
        return
    medians = [statistics.median(samples) for pair in pairing.seconds for samples in pair]
    drift, ratio = max(medians) / min(medians) - 1, pairing.ratio
    assert ratio.low is not None and ratio.high is not None
    reach = (ratio.high - ratio.low) / 2
    yield Finding(
        "drift",
        f"on {device}, one program's time varied by {drift:.1%} over {len(medians)} processes",
        "Rely on speed-ups and `compare --live`, not on times from different moments."
        if drift > _QUIET_DRIFT
        else None,
    )
    yield Finding(
        "noise",
        f"paired with itself it measured {ratio.estimate:.3f} ±{reach:.1%}",
        "Stop other programs, or raise timing.budget_s." if reach > _QUIET_PAIRS else None,
    )
