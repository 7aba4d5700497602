"""Writes a recorded module, and the setting that its script runs it in, as overrides."""

from collections.abc import Sequence

from bench_runner.config.compose.keywords import spell
from bench_runner.config.compose.overrides import quoted
from bench_runner.scripts.recording.candidate import Candidate, ScriptLoader, ScriptSetting

_FP32_OPTIONS = {None: "fp32", True: "tf32", False: "fp32_strict"}


def key_of(line: str) -> str:
    return line.partition("=")[0].lstrip("+~")


def overrides_for(generates: bool, typed: Sequence[str]) -> list[str]:
    """Returns the typed overrides without the limits on quality that are meant for the script's other modules."""
    return [line for line in typed if key_of(line) not in other_limits(generates)]


def other_limits(generates: bool) -> tuple[str, ...]:
    """Returns the keys of the limits on quality that have no measure in such a module."""
    if generates:
        return "verify.min_agreement", "verify.min_snr_db", "verify.min_cosine"
    return ("verify.max_wer",)


def model_overrides(file: str, name: str) -> list[str]:
    return ["model=script", f"model.recording={quoted(file)}", f"model.label={quoted(name)}"]


def place_overrides(setting: ScriptSetting) -> list[str]:
    """Returns what holds for every setting: the script's device and threads, and its setting as the baseline."""
    lines = [f"device={setting.device}"]
    if setting.threads:
        lines.append(f"threads={setting.threads}")
    lines += [f"baseline.{key}={value}" for key, value in _options(setting).items()]
    if setting.compiled and setting.channels_last:  # No option stands for both.
        lines.append(f"++baseline.resolved={spell(_sections(setting), 'baseline')}")
    return lines


def setting_overrides(setting: ScriptSetting) -> list[str]:
    lines = [f"{key}={value}" for key, value in _options(setting).items()]
    if setting.compiled and setting.channels_last:
        lines.append("optimize.channels_last=true")
    return lines


def training_overrides(candidate: Candidate, returns_loss: bool) -> list[str]:
    if not candidate.has_backward:
        return []
    lines = ["suite=train", *(f"suite.train.{key}={value}" for key, value in candidate.optimizer.items())]
    if returns_loss:
        lines.append("model.loss=model")
    return lines


def loader_overrides(loader: ScriptLoader) -> list[str]:
    assert loader.file is not None
    keys = [f"data.{key}={str(value).lower()}" for key, value in loader.keys.items()]
    return ["data=script", f"data.recording={quoted(loader.file)}", *keys, f"batch_size={loader.batch_size}"]


def _options(setting: ScriptSetting) -> dict[str, str]:
    """Returns the keys of the setting that are not as in eager fp32."""
    precision = _FP32_OPTIONS[setting.tf32]
    if setting.weights != "fp32":
        precision = setting.weights
    elif setting.autocast:
        precision = f"amp_{setting.autocast}"
    options = {}
    if precision != "fp32":
        options["precision"] = precision
    if setting.compiled or setting.channels_last:
        options["optimize"] = setting.compiled or "channels_last"
    if setting.cudnn_benchmark:
        options["cudnn_benchmark"] = "true"
    return options


def _sections(setting: ScriptSetting) -> dict[str, object]:
    """Returns the sections of a compiled setting with channels_last."""
    precision: dict[str, object] = {"tf32": setting.tf32}
    if setting.weights != "fp32":
        precision = {"weights": setting.weights}
    elif setting.autocast:
        precision = {"autocast": setting.autocast}
    compile_mode = str(setting.compiled).removeprefix("compile").strip("_").replace("_", "-")
    optimize = {"mode": "compile", "channels_last": True, "compile_mode": compile_mode or None}
    return {"precision": precision, "optimize": optimize}
