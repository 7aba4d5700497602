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
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.sandbox.sandbox import try_sandbox
from bench_runner.store import scheduler
from bench_runner.timing.pairing import measure_pairs

_NOISE_MODEL = ["model=waveunet", "model.width=8", "model.depth=3", "chunk_size=8192", "threads=1", "timing.budget_s=5"]
_NOISE_TIMEOUT_S = 300
# A quiet machine stays within these shares of a time.
_MOST_DRIFT = 0.1
_MOST_HALF_WIDTH = 0.02
_LEAST_FREE_DISK_BYTES = 2**28


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`. One with a `fix` is a problem, and a fatal one keeps any sweep from running."""

    topic: str
    text: str
    fix: str | None = None
    is_fatal: bool = False


def check_up(store_root: Path, note: Callable[[str], None]) -> Iterator[Finding]:
    """Yields each finding as it is made. The last ones take some seconds, since they measure."""
    with WorkerPool() as pool:
        try:
            devices = Devices(pool)
            machine = devices.describe("cpu")
        except BenchError as error:
            yield Finding("torch", str(error), fix="Install torch 2.9 or later into this Python.", is_fatal=True)
            return
        yield _versions(machine)
        yield Finding("cpu", f"{machine['cpu_name']}, {units.counted(machine['cpu_count'], 'usable core')}")
        wanted_device = "auto"
        try:
            yield from _gpus(devices, machine)
        except UsageError as error:
            fix = "Check each with nvidia-smi, and hide a bad one with CUDA_VISIBLE_DEVICES."
            yield Finding("gpu", str(error), fix)
            wanted_device = "cpu"
        yield _compiler()
        yield _sandbox()
        yield _slurm()
        yield from _extras(pool, machine["libraries"])
        yield from _plugins(pool)
        yield _store(store_root)
        config = plan_sweep([*_NOISE_MODEL, f"device={wanted_device}"]).config
        with avoiding_busy_gpus(devices, [config], note) as free_devices:
            device = free_devices.resolve(wanted_device)
            with free_devices.reserved([device], note):
                yield from _noise(free_devices.pool, config, device)


def _versions(machine: Figures) -> Finding:
    versions = {name: machine[f"{name}_version"] for name in ("bench_runner", "python", "torch", "cuda", "cudnn")}
    return Finding("versions", ", ".join(f"{name} {version}" for name, version in versions.items() if version))


def _gpus(devices: Devices, machine: Figures) -> Iterator[Finding]:
    if not devices.gpus:
        yield _no_gpu(devices)
        return
    for gpu in devices.gpus:
        memory = units.size(gpu["device_memory_bytes"])
        text = f"{gpu['device']} {gpu['device_name']}, {memory}, driver {gpu['driver_version']}"
        if gpu["driver_version"]:
            yield Finding("gpu", text)
        else:
            yield Finding("gpu", text, fix="NVML does not answer, so context memory will be null.")
        why_busy = Card(gpu["device_uuid"]).why_busy()
        if why_busy:
            yield Finding("gpu", f"{gpu['device']} is busy: {why_busy}", fix="Wait for it, or use another.")
    if not machine["cudnn_version"]:
        fix = 'For the cause, run: python -c "import torch; torch.backends.cudnn.version()"'
        yield Finding("cudnn", "torch finds none that suits it and these GPUs", fix)
    yield _cuda_toolkit()


def _no_gpu(devices: Devices) -> Finding:
    fix = None
    if shutil.which("nvidia-smi"):
        fix = "nvidia-smi is here, so check CUDA_VISIBLE_DEVICES, and install a CUDA build of torch for this driver."
    return Finding("gpu", f"none: {devices.why_no_gpu}", fix)


def _cuda_toolkit() -> Finding:
    """Looks for CUDA's headers where torch.utils.cpp_extension does."""
    nvcc = shutil.which("nvcc")
    guess = Path(nvcc).parents[1] if nvcc else Path("/usr/local/cuda")
    home = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or guess)
    if os.access(home / "include/cuda.h", os.R_OK):
        return Finding("cuda toolkit", str(home))
    fix = "aot on a GPU needs its headers: install it, and set CUDA_HOME to its folder."
    return Finding("cuda toolkit", f"none in {home}", fix)


def _compiler() -> Finding:
    variables = compile_switched_off_by()
    if variables:
        return Finding("compiler", f"{variables[0]}=1 turns torch.compile off", fix=f"Unset {variables[0]}.")
    if "CXX" in os.environ:
        compiler = shutil.which(os.environ["CXX"])
    else:
        compiler = shutil.which("g++") or shutil.which("clang++")
    if compiler:
        return Finding("compiler", compiler)
    return Finding("compiler", "no C++ compiler", fix="compile and aot need one: install g++, or set CXX.")


def _sandbox() -> Finding:
    """Says how a script's writes would be held back, if it ran in this folder."""
    sandbox = try_sandbox(ScriptCommand(("python",), Path.cwd()))
    if sandbox.why_no_overlay is None:
        return Finding("sandbox", "overlays take the file writes of a script, and of every program that it starts")
    return Finding("sandbox", f"redirects, since {sandbox.why_no_overlay}. For a script: {sandbox.description}")


def _slurm() -> Finding:
    if not shutil.which("sinfo"):
        return Finding("slurm", "not installed")
    try:
        names = ", ".join(partition.name for partition in scheduler.partitions())
        return Finding("slurm", f"partitions: {names}; arrays of up to {scheduler.cluster().max_array_tasks} jobs")
    except scheduler.NoAnswer as error:
        return Finding("slurm", f"installed, but {error}", "Check SLURM_CONF, or try a login node.")


def _extras(pool: WorkerPool, versions: dict[str, str]) -> Iterator[Finding]:
    """Imports each optional module that is installed, in a worker."""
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
    """Loads each outside plug-in's spec here, and imports its implementation in a worker."""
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
    free_bytes = shutil.disk_usage(existing).free
    fix = None
    if free_bytes < _LEAST_FREE_DISK_BYTES:
        fix = "Free some space."
    return Finding("store", f"{root}, {units.size(free_bytes)} free", fix)


def _noise(pool: WorkerPool, config: Config, device: str) -> Iterator[Finding]:
    """Compares a small model with itself, so that every difference is the machine's."""
    context = RunContext(pool=pool, device=device, log=Path(os.devnull), deadline=Deadline(_NOISE_TIMEOUT_S))
    try:
        with WorkerFactory(config, "inference", context) as factory:
            pairing = measure_pairs(factory, factory, config.timing)
    except WorkerFailed as failure:
        fix = "Reinstall torch." if device == CPU.name else "Free the GPU if it is busy, or else reinstall torch."
        yield Finding("noise", f"a small model does not run on {device}: {failure}", fix, is_fatal=True)
        return
    yield _drift(device, medians=[statistics.median(samples) for pair in pairing.seconds for samples in pair])
    ratio = pairing.ratio
    assert ratio.low is not None and ratio.high is not None
    yield _paired_noise(ratio.estimate, half_width=(ratio.high - ratio.low) / 2)


def _drift(device: str, medians: list[float]) -> Finding:
    """Returns how far the median times of several processes of one program lie apart."""
    drift = max(medians) / min(medians) - 1
    fix = None
    if drift > _MOST_DRIFT:
        fix = "Rely on speed-ups and `compare --live`, not on times from different moments."
    text = f"on {device}, one program's time varied by {drift:.1%} over {len(medians)} processes"
    return Finding("drift", text, fix)


def _paired_noise(ratio: float, half_width: float) -> Finding:
    fix = None
    if half_width > _MOST_HALF_WIDTH:
        fix = "Stop other programs, or raise timing.budget_s."
    return Finding("noise", f"paired with itself it measured {ratio:.3f} ±{half_width:.1%}", fix)
