"""The advice's code: the lines of plain PyTorch that apply a setting. This module imports no torch.

They start from a user's `model` and input `x`, both already on the device. Training also uses the user's `target`,
`loss_fn` and `optimizer`.
"""

from bench_runner.backends.spec import Usage
from bench_runner.config.precision import Precision
from bench_runner.config.setting import Setting
from bench_runner.models.spec import ModelSpec

_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}
_CASTS = {"fp16": ".half()", "bf16": ".bfloat16()", "fp32": ""}
_CHANNELS_LAST = ".to(memory_format=torch.channels_last)"


def snippet(setting: Setting, usage: Usage, model: type[ModelSpec], input_axes: int) -> list[str]:
    """Returns the lines that apply the setting and take a step. There are none where only an export can do that."""
    precision = setting.precision
    mode = setting.optimize
    if precision.quantize or mode.routes or mode.by_length:
        return []
    mode_lines = mode.code(usage)
    if mode_lines is None:
        return []

    lines = ["import torch", *_switches(setting, usage), *_conversion(setting, usage, input_axes)]
    lines += mode.set_up_code(precision, model)
    no_grad = [] if usage.is_training else ["torch.no_grad()"]
    if mode.records_autocast:
        lines += _within(no_grad + _autocast(precision, usage, ", cache_enabled=False"), mode_lines)
        autocast = []
    else:
        lines += mode_lines
        autocast = _autocast(precision, usage)

    if usage.is_training:
        return lines + _training_step(precision, usage, autocast)
    return lines + _within(no_grad + autocast, ["y = model(x)"])


def _switches(setting: Setting, usage: Usage) -> list[str]:
    """Returns the lines that set cuDNN's autotuning and TF32."""
    if not usage.device.has_cuda_switches:
        return []
    lines = []
    if setting.cudnn_benchmark:
        lines.append("torch.backends.cudnn.benchmark = True")
    tf32 = setting.precision.tf32
    if tf32 is not None:
        lines.append(f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {tf32}")
    return lines


def _conversion(setting: Setting, usage: Usage, input_axes: int) -> list[str]:
    """Returns the lines that give the model and its input their type and layout."""
    lines = []
    if usage.is_training and setting.precision.weights == "fp16":
        lines.append("masters = [p.detach().clone() for p in model.parameters()]")
        lines.append("optimizer = type(optimizer)(masters, lr=optimizer.defaults['lr'])  # and your other options")
    phase = "train" if usage.is_training else "eval"
    cast = _CASTS[setting.precision.weights]
    layout = ""
    if setting.optimize.channels_last:
        layout = _CHANNELS_LAST
    lines.append(f"model = model.{phase}(){cast}{layout}")
    if cast:
        lines.append(f"x = x{cast} if x.is_floating_point() else x")
    if layout and input_axes == 4:
        lines.append(f"x = x{layout}")
    return lines


def _autocast(precision: Precision, usage: Usage, keywords: str = "") -> list[str]:
    if not precision.autocast:
        return []
    return [f'torch.autocast("{usage.device.name}", {_DTYPES[precision.autocast]}{keywords})']


def _within(contexts: list[str], body: list[str]) -> list[str]:
    if not contexts:
        return body
    return [f"with {', '.join(contexts)}:", *(f"    {line}" for line in body)]


def _training_step(precision: Precision, usage: Usage, autocast: list[str]) -> list[str]:
    """Returns one step. In fp16 it spells out `portable.fp16.scaled_update`, and a test holds both to one result."""
    forward = ["# In each step:", *_within(autocast, ["loss = loss_fn(model(x).float(), target)"])]
    if "fp16" not in (precision.weights, precision.autocast):
        return [*forward, "loss.backward()", "optimizer.step()", "optimizer.zero_grad()"]
    lines = [f'scaler = torch.amp.GradScaler("{usage.device.name}")', *forward, "scaler.scale(loss).backward()"]
    if precision.weights != "fp16":
        return [*lines, "scaler.step(optimizer)", "scaler.update()", "optimizer.zero_grad()"]
    return [
        *lines,
        "for p, master in zip(model.parameters(), masters):",
        "    master.grad, p.grad = None if p.grad is None else p.grad.float(), None",
        "scaler.step(optimizer)",
        "scaler.update()",
        "for p, master in zip(model.parameters(), masters):",
        "    p.data.copy_(master)",
    ]
