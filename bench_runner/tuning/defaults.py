"""The settings that `tune` tries when the user lists none."""

from collections.abc import Iterator, Sequence

from bench_runner.backends.spec import Usage
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.core import extras
from bench_runner.devices.spec import DeviceKind
from bench_runner.tuning.candidates import Cost

# For each mode its precisions. The cheapest come first, and among equals those that most often win.
_ON_A_CPU = {
    "default": "fp32 amp_bf16",
    "channels_last": "fp32 amp_bf16",
    "openvino": "amp_bf16 fp32 int8",
    "onnxruntime": "fp32 int8 int8_dynamic",
    "jit": "fp32",
    "compile": "amp_bf16 fp32",
    "aot": "amp_bf16 fp32",
}
_ON_A_GPU = {
    "default": "fp32 tf32 amp_fp16 amp_bf16",
    "channels_last": "fp32 tf32 amp_fp16 amp_bf16",
    "tensorrt": "fp32 fp16 int8",
    "onnxruntime": "fp32 fp16",
    "compile": "amp_bf16 amp_fp16 tf32 fp32",
    "compile_reduce_overhead": "amp_bf16 amp_fp16 tf32 fp32",
}


def _pairs(kind: DeviceKind) -> list[tuple[str, str]]:
    table = _ON_A_GPU if kind.is_accelerator else _ON_A_CPU
    return [(precision, mode) for mode, precisions in table.items() for precision in precisions.split()]


def as_lists(kind: DeviceKind) -> list[str]:
    """The overrides of a grid that holds them all."""
    precisions, modes = (",".join(dict.fromkeys(names)) for names in zip(*_pairs(kind), strict=True))
    return [f"precision={precisions}", f"optimize={modes}"]


def cost_of(config: Config) -> Cost:
    mode = config.optimize
    return (
        Cost.NONE if mode.is_eager else Cost.COMPILE if mode.is_compiled and not mode.has_own_allocator else Cost.EXPORT
    )


def chosen(grid: Sequence[Experiment], kind: DeviceKind) -> tuple[list[Experiment], list[str]]:
    """Those that suit the device and the benchmark and are installed, and what to do to have the others."""
    kept, hints = [], dict[str, None]()
    for experiment in _in_order(grid, kind):
        config = experiment.config
        (benchmark, options), *_ = config.suite.items()
        precision, mode = config.precision, config.optimize
        if mode.refusal(Usage(kind, options.is_training, 1, precision)) or (precision.quantize and options.is_training):
            continue
        is_open_to_loss = config.has_samples(benchmark) or config.verify.has_task_limits or config.verify.tolerance
        if not config.has_samples(benchmark) and precision.quantize:
            hints["To try int8, give real input: data, verify.input or suite.track.file."] = None
        elif precision.autocast and not (kind.is_accelerator or is_open_to_loss):
            hints["To try bf16, give real input or --max-error."] = None
        elif missing := _missing(config):
            hints[f"{missing} may be faster. In the bench-runner checkout, run: {extras.install_command(missing)}"] = (
                None
            )
        else:
            kept.append(experiment)
    return kept, list(hints)


def _in_order(grid: Sequence[Experiment], kind: DeviceKind) -> Iterator[Experiment]:
    for pair in _pairs(kind):
        yield from (one for one in grid if (precision_label(one.plain), optimize_label(one.plain)) == pair)


def _missing(config: Config) -> str | None:
    """The runtime, whose extra brings the rest."""
    modules = [name.partition(".")[0] for name in config.optimize.libraries_for(config.precision)]
    is_here = config.launcher.has_own_python or all(map(extras.is_installed, modules))
    return None if is_here else modules[0]
