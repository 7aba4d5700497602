"""A training script's setting as the lines that its author would write."""

from collections.abc import Iterator

from bench_runner.portable.allocator import KEPT_BYTES, LARGEST_KEPT_BLOCK_BYTES
from bench_runner.portable.train_setting import TrainSetting
from bench_runner.report.text import short_path
from bench_runner.tuning.training.facts import TrainingFacts

_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}


def lines_for(setting: TrainSetting, facts: TrainingFacts, with_places: bool) -> Iterator[str]:
    """`with_places` names the script's files, which an export must not."""
    if setting.keeps_memory:
        variables = f"MALLOC_TRIM_THRESHOLD_={KEPT_BYTES} MALLOC_MMAP_THRESHOLD_={LARGEST_KEPT_BLOCK_BYTES}"
        yield f"# In the shell: export {variables}"
    if setting.threads:
        yield f"torch.set_num_threads({setting.threads})"
    if setting.tf32:
        yield 'torch.set_float32_matmul_precision("high")'
    if setting.cudnn_benchmark:
        yield "torch.backends.cudnn.benchmark = True"
    for name, loader in setting.loaders.items():
        arguments = ", ".join(f"{key}={value}" for key, value in loader.changes().items())
        which = f"of {name.partition(',')[0]}"
        if with_places:
            which = f"that {short_path(facts.loaders[name].place)} reads"
        yield f"loader = DataLoader(..., {arguments})  # the one {which}"
        if loader.persistent_workers:
            yield "# torch's own persistent workers shuffle later epochs otherwise, and miss changes to the data set."
    yield from _model_lines(setting)
    if setting.optimizer:
        yield f"optimizer = ...(..., {setting.optimizer}=True)"
    yield from _step_lines(setting, facts.device_type)


def _model_lines(setting: TrainSetting) -> Iterator[str]:
    if setting.channels_last:
        yield "model.to(memory_format=torch.channels_last)  # before the optimizer is made"
    if setting.checkpointing:
        share = "each of" if setting.checkpointing == 1 else f"the first {setting.checkpointing:.0%} of"
        yield f"x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)  # for {share} the repeated blocks"
    call = f'compile(dynamic={setting.any_shape}, options={{"fallback_random": True}})'
    if setting.compile == "whole":
        yield f"model.{call}  # in place, so that its keys get no prefix"
    elif setting.compile == "blocks":
        yield "for block in blocks:  # the model's repeated ones"
        yield f"    block.{call}"


def _step_lines(setting: TrainSetting, device_type: str) -> Iterator[str]:
    if setting.autocast == "fp16":
        yield f'scaler = torch.amp.GradScaler("{device_type}", init_scale=1024)  # once'
    step = ["output = model(x)", "loss = loss_fn(output, target)"]
    if setting.autocast:
        step = [f'with torch.autocast("{device_type}", {_DTYPES[setting.autocast]}):', f"    {step[0]}"]
        step.append("loss = loss_fn(output.float(), target)")
    backward = "scaler.scale({}).backward()" if setting.autocast == "fp16" else "({}).backward()"
    if setting.accumulate > 1:
        count = setting.accumulate
        yield f"for x, target in zip(inputs.tensor_split({count}), targets.tensor_split({count})):"
        yield from (f"    {line}" for line in [*step, backward.format("loss * len(x) / len(inputs)")])
    elif setting.autocast:
        yield from step
    if setting.autocast == "fp16":
        if setting.accumulate == 1:
            yield backward.format("loss")
        yield "scaler.step(optimizer)  # Call scaler.unscale_(optimizer) before any clipping."
        yield "scaler.update()"
