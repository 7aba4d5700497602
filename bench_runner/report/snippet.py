"""The lines of PyTorch that apply a setting to a user's `model` and input `x`, both already on the device."""

from bench_runner.backends.spec import Usage
from bench_runner.config.setting import Setting
from bench_runner.models.spec import ModelSpec

_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}
_CASTS = {"fp16": ".half()", "bf16": ".bfloat16()", "fp32": ""}


def snippet(setting: Setting, usage: Usage, model: type[ModelSpec], input_axes: int) -> list[str]:
    """Training also uses the user's `target`, `loss_fn` and `optimizer`. Nothing for int8 or a mode with no code."""
    precision, optimize, is_training, device = setting.precision, setting.optimize, usage.is_training, usage.device.name
    if precision.quantize or (code := optimize.code(usage)) is None:
        return []
    lines = ["import torch"]
    if usage.device.has_cuda_switches and setting.cudnn_benchmark:
        lines.append("torch.backends.cudnn.benchmark = True")
    if usage.device.has_cuda_switches and precision.tf32 is not None:
        lines.append(f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {precision.tf32}")
    has_masters = is_training and precision.weights == "fp16"
    if has_masters:
        lines.append("masters = [p.detach().clone() for p in model.parameters()]")
        lines.append("optimizer = type(optimizer)(masters, lr=optimizer.defaults['lr'])  # and your other options")
    cast, layout = _CASTS[precision.weights], ".to(memory_format=torch.channels_last)" * optimize.channels_last
    lines.append(f"model = model.{'train' if is_training else 'eval'}(){cast}{layout}")
    if cast:
        lines.append(f"x = x{cast} if x.is_floating_point() else x")
    if layout and input_axes == 4:
        lines.append(f"x = x{layout}")

    autocast = [f'torch.autocast("{device}", {_DTYPES[precision.autocast]})'] if precision.autocast else []
    no_grad = [] if is_training else ["torch.no_grad()"]
    lines += optimize.set_up_code(precision, model)
    if optimize.records_autocast:
        uncached = [context[:-1] + ", cache_enabled=False)" for context in autocast]
        code, autocast = _within([*no_grad, *uncached], code), []
    lines += code
    if not is_training:
        return lines + _within([*no_grad, *autocast], ["y = model(x)"])
    return lines + _training_step(autocast, device, "fp16" in (precision.weights, precision.autocast), has_masters)


def _within(contexts: list[str], body: list[str]) -> list[str]:
    return [f"with {', '.join(contexts)}:", *(f"    {line}" for line in body)] if contexts else body


def _training_step(autocast: list[str], device: str, scales_loss: bool, has_masters: bool) -> list[str]:
    lines = [f'scaler = torch.amp.GradScaler("{device}")'] if scales_loss else []
    lines += ["# In each step:", *_within(autocast, ["loss = loss_fn(model(x).float(), target)"])]
    if not scales_loss:
        return [*lines, "loss.backward()", "optimizer.step()", "optimizer.zero_grad()"]
    lines.append("scaler.scale(loss).backward()")
    if not has_masters:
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
