"""The settings that `tune` tries when the user lists none."""

from collections.abc import Collection, Sequence

from bench_runner.backends.spec import Usage
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.registry import MODES
from bench_runner.config.setting import Setting
from bench_runner.core import extras
from bench_runner.devices.spec import DeviceKind

Table = dict[str, tuple[str, ...]]  # for each mode its precisions, with those that most often win first
Labels = tuple[str, str]  # of a precision and a mode

_EAGER_ON_A_CPU: Table = {
    "default": ("fp32", "amp_bf16"),
    "channels_last": ("fp32", "amp_bf16"),
}
_COMPILED_ON_A_CPU: Table = {
    "jit": ("fp32",),
    "compile": ("amp_bf16", "fp32"),
    "aot": ("amp_bf16", "fp32"),
}
_EAGER_ON_A_GPU: Table = {
    "default": ("fp32", "tf32", "amp_fp16", "amp_bf16"),
    "channels_last": ("fp32", "tf32", "amp_fp16", "amp_bf16"),
}
_COMPILED_ON_A_GPU: Table = {
    "compile": ("amp_bf16", "amp_fp16", "tf32", "fp32"),
    "compile_reduce_overhead": ("amp_bf16", "amp_fp16", "tf32", "fp32"),
}
# A decoder's step is short, so autocast's casts cost what it gains, and launching kernels is most of its time.
_GENERATION_ON_A_CPU: Table = {"default": ("fp32",), "compile": ("fp32",)}
_GENERATION_ON_A_GPU: Table = {
    "default": ("fp32", "tf32", "fp16", "bf16"),
    "compile_reduce_overhead": ("fp32", "bf16", "fp16"),
}


def lists_settings(experiments: Sequence[Experiment]) -> bool:
    """Whether the user gave several values for precision, optimize or cudnn_benchmark."""
    first = experiments[0].config.setting
    return any(experiment.config.setting != first for experiment in experiments)


class DefaultSettings:
    """The device's usual settings, narrowed to the precision or the mode that the user has fixed.

    The user's own setting comes first. It is what the same overrides would measure in a sweep.
    """

    def __init__(self, config: Config, named_keys: Collection[str], kind: DeviceKind) -> None:
        """`named_keys` are those of the command line and of its preset. A config file shows only in `config`."""
        self._kind = kind
        self._generates = "generate" in config.suite
        named_sections = {key.partition(".")[0] for key in named_keys}
        self._fixes_precision = "precision" in named_sections or config.precision != Setting().precision
        self._fixes_mode = "optimize" in named_sections or config.optimize != Setting().optimize
        self._users_labels = _labels_of(config)
        self._labels = list(dict.fromkeys([self._users_labels, *self._usual_labels()]))

    @property
    def overrides(self) -> list[str]:
        """The overrides of a grid that holds all of the settings. Empty if both keys are fixed."""
        overrides = []
        if not self._fixes_precision:
            precisions = dict.fromkeys(precision for precision, _ in self._labels)
            overrides.append(f"precision={','.join(precisions)}")
        if not self._fixes_mode:
            modes = dict.fromkeys(mode for _, mode in self._labels)
            overrides.append(f"optimize={','.join(modes)}")
        return overrides

    def choose(self, grid: Sequence[Experiment]) -> tuple[list[Experiment], list[str]]:
        """Returns the grid's experiments that can run and be judged, in order, and hints on how to get the others."""
        by_labels: dict[Labels, list[Experiment]] = {labels: [] for labels in self._labels}
        for experiment in grid:
            by_labels.get(_labels_of(experiment.config), []).append(experiment)
        chosen = []
        hints = []
        for labels, experiments in by_labels.items():
            for experiment in experiments:
                if labels != self._users_labels and self._is_refused(experiment.config):
                    continue
                hint = self._hint_for_lossy(experiment.config) or _hint_for_missing_library(experiment.config)
                if hint:
                    hints.append(hint)
                else:
                    chosen.append(experiment)
        # If none is left, the user's own setting runs all the same, and its error or its row says what it lacks.
        return chosen or by_labels[self._users_labels], list(dict.fromkeys(hints))

    def _usual_labels(self) -> list[Labels]:
        """Returns the table's settings that agree with the fixed key."""
        table = _generation_settings(self._kind) if self._generates else _usual_settings(self._kind)
        users_precision, users_mode = self._users_labels
        if self._fixes_mode:
            # A mode that the table lacks, such as a plug-in's, gets the precisions of eager PyTorch.
            table = {users_mode: table.get(users_mode, table["default"])}
        if self._fixes_precision:
            # A precision that the table lacks, such as fp32_strict, is tried in every mode.
            modes = [mode for mode, precisions in table.items() if users_precision in precisions] or list(table)
            return [(users_precision, mode) for mode in modes]
        return [(precision, mode) for mode, precisions in table.items() for precision in precisions]

    def _is_refused(self, config: Config) -> bool:
        """Whether the setting does not apply to this device or benchmark."""
        (spec,) = config.suite.values()
        if config.precision.quantize and spec.is_training:
            return True
        return bool(
            config.optimize.why_unsupported(Usage(self._kind, spec.is_training, 1, config.precision, spec.generates))
        )

    def _hint_for_lossy(self, config: Config) -> str | None:
        """Returns what it takes to judge a lower precision, if that is lacking."""
        (benchmark,) = config.suite
        has_real_input = config.has_samples(benchmark)
        if config.precision.quantize and not has_real_input:  # Checked on noise, it could never be the answer.
            return "To try int8, give real input: data, verify.input or suite.track.file."
        if self._fixes_precision:
            return None
        is_open_to_loss = has_real_input or config.verify.has_task_limits or config.verify.tolerance
        if config.precision.autocast and not (self._kind.is_accelerator or is_open_to_loss):
            return "To try bf16, give real input or --max-error."
        return None


def _usual_settings(kind: DeviceKind) -> Table:
    """Returns the device's table, the cheapest modes first. A runtime's spec names its own precisions."""
    names = sorted(MODES.builtin, key=lambda name: MODES.spec(name).tuning_order)
    if kind.is_accelerator:
        runtimes = {name: MODES.spec(name).tuned_on_gpu for name in names if MODES.spec(name).tuned_on_gpu}
        return _EAGER_ON_A_GPU | runtimes | _COMPILED_ON_A_GPU
    runtimes = {name: MODES.spec(name).tuned_on_cpu for name in names if MODES.spec(name).tuned_on_cpu}
    return _EAGER_ON_A_CPU | runtimes | _COMPILED_ON_A_CPU


def _generation_settings(kind: DeviceKind) -> Table:
    specs = sorted(((name, MODES.spec(name)) for name in MODES.builtin), key=lambda entry: entry[1].tuning_order)
    if kind.is_accelerator:
        return _GENERATION_ON_A_GPU | {name: spec.generation_on_gpu for name, spec in specs if spec.generation_on_gpu}
    return _GENERATION_ON_A_CPU | {name: spec.generation_on_cpu for name, spec in specs if spec.generation_on_cpu}


def _labels_of(config: Config) -> Labels:
    plain = config.setting.model_dump(mode="json")
    return precision_label(plain), optimize_label(plain)


def _hint_for_missing_library(config: Config) -> str | None:
    """Returns how to install the setting's runtime, whose extra brings the rest, if anything of it is missing."""
    modules = [name.partition(".")[0] for name in config.optimize.libraries_for(config.precision)]
    if config.launcher.has_own_python or all(map(extras.is_installed, modules)):
        return None
    return f"{modules[0]} may be faster. In the bench-runner checkout, run: {extras.install_command(modules[0])}"
