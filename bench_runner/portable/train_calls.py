"""Makes a trained module's calls in a setting. The module itself is never changed, and so neither is a checkpoint."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bench_runner.portable.accumulation import micro_batches
from bench_runner.portable.checkpointing import checkpoint_blocks
from bench_runner.portable.compiling import repeated_blocks
from bench_runner.portable.outermost import ModuleCall, tensors_in
from bench_runner.portable.outputs import map_tensors
from bench_runner.portable.train_setting import TrainSetting
from bench_runner.portable.wrapping import replace, unwrapped

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CALLS_BEFORE_COMPILING = 20  # of a shape other than the first, so that a short last batch seldom is compiled
_MOST_COMPILED_SHAPES = 4
# Otherwise compiled dropout would draw less from the generator that also shuffles the data.
_COMPILE_OPTIONS: dict[str, Any] = {"fallback_random": True}
_SPLIT_ROUNDING = 1e-4


def name_of(module: nn.Module) -> str:
    """Returns what tells a model from another. Its width and its vocabulary may change."""
    module = unwrapped(module)
    return f"{type(module).__name__} with {sum(1 for _ in module.parameters())} weight tensors"


def has_trained_weights(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def shapes_of(call: ModuleCall) -> tuple[object, ...]:
    return tuple(x.shape for x in tensors_in((call.args, call.kwargs)) if not x.is_nested)


class TrainedModule:
    """One module's part of a setting. It holds no reference to that module."""

    def __init__(self, call: ModuleCall, setting: TrainSetting, device_type: str, leave_out: Callable[[str], None]):
        """`leave_out` is told of a change that cannot be made, in a sentence."""
        module = call.module
        self._setting = setting
        self._device_type = device_type
        self._leave_out = leave_out
        self._shapes: Counter[object] = Counter()
        self._compiled_shapes: set[object] = set()
        self._compiled: Callable[..., Any] | None = None
        self._compiled_blocks: dict[nn.Module, Callable[..., Any]] = {}
        self._uses_compiled = False  # in the last call, and so in its backward pass
        self._checkpointed = {}
        self._micro_batches = setting.accumulate
        if setting.checkpointing:
            blocks = checkpoint_blocks(module, setting.checkpointing)
            self._checkpointed = {block: vars(block).pop("forward") for block in blocks}
        if setting.accumulate > 1 and not _splits_alike(call, setting.accumulate):
            self._micro_batches = 1
            leave_out(f"{type(module).__name__} is not given micro-batches, since they would change its output.")
        self._draws_once = self._micro_batches > 1 and not _draws_by_element(call, self._micro_batches)
        compile_ = functools.partial(torch.compile, dynamic=setting.any_shape, options=_COMPILE_OPTIONS)
        if setting.compile == "whole":  # Dynamo limits the compilations of each code object.
            self._compiled = compile_(FunctionType(_call.__code__.replace(), globals()))
        elif setting.compile == "blocks":
            compiled = compile_(FunctionType(_call_block.__code__.replace(), globals()))
            self._compiled_blocks = {block: functools.partial(compiled, block) for block in repeated_blocks(module)}

    def make(self, call: ModuleCall) -> Any:
        """Returns the call's output, in the type and layout that the script expects."""
        self._uses_compiled = self._takes_compiled(call)
        if not self._uses_compiled:
            return self._make(call)
        try:
            return self._make(call)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            self._leave_out(f"{type(call.module).__name__} is not compiled, since that fails: {cause}")
        self._compiled = None
        self._compiled_blocks = {}
        return self.make(call)

    def enter(self, undoing: ExitStack) -> None:
        """Puts the blocks into the setting, for a call or a backward pass, which may run them again."""
        for block, forward in self._checkpointed.items():
            replace(undoing, block, "forward", forward)
        if self._uses_compiled:
            for block, compiled in self._compiled_blocks.items():
                replace(undoing, block, "_compiled_call_impl", compiled)

    def _takes_compiled(self, call: ModuleCall) -> bool:
        if not (self._compiled or self._compiled_blocks):
            return False
        shapes = (call.module.training, *shapes_of(call))
        if self._setting.any_shape or shapes in self._compiled_shapes:
            return True
        if len(self._compiled_shapes) == _MOST_COMPILED_SHAPES:
            return False
        self._shapes[shapes] += 1
        if not self._compiled_shapes or self._shapes[shapes] >= _CALLS_BEFORE_COMPILING:
            self._compiled_shapes.add(shapes)
        return shapes in self._compiled_shapes

    def _make(self, call: ModuleCall) -> Any:
        setting = self._setting
        function = _call
        if self._uses_compiled and self._compiled:
            function = self._compiled
        forward = functools.partial(function, call.module, call.is_direct)
        with ExitStack() as undoing:
            self.enter(undoing)
            if setting.channels_last:
                convolve_channels_last(undoing)
            if setting.autocast:
                undoing.enter_context(torch.autocast(self._device_type, HALVES[setting.autocast]))
            if self._micro_batches > 1:
                output = _in_micro_batches(forward, self._micro_batches, call, self._draws_once)
            elif function is _call:
                output = call.proceed()
            else:
                output = forward(*call.args, **call.kwargs)
        if setting.autocast or setting.channels_last:
            return map_tensors(self._as_before, output)
        return output

    def _as_before(self, x: Tensor) -> Tensor:
        if self._setting.autocast and x.dtype == HALVES[self._setting.autocast]:
            x = x.float()
        is_image = self._setting.channels_last and x.layout == torch.strided and x.dim() == 4
        if is_image and x.is_contiguous(memory_format=torch.channels_last):
            return x.contiguous()
        return x


def _call(module: nn.Module, is_direct: bool, /, *args: Any, **kwargs: Any) -> Any:
    if is_direct:
        return module.forward(*args, **kwargs)
    return module(*args, **kwargs)


def _call_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would skip a block of one of torch's own classes, if that were the frame to compile."""
    return block._call_impl(*args, **kwargs)


def _in_channels_last(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolve(layer: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.dim() == 4:
            input = input.to(memory_format=torch.channels_last)
        return method(layer, input, *args, **kwargs)

    return convolve


_CONVOLUTIONS = [
    (kind, name, _in_channels_last(getattr(kind, name)))
    for kind, name in ((nn.Conv2d, "_conv_forward"), (nn.ConvTranspose2d, "forward"))
]


def convolve_channels_last(undoing: ExitStack) -> None:
    """A convolution follows its input's layout, so its weights and their optimizer's state can keep theirs."""
    for kind, name, method in _CONVOLUTIONS:
        replace(undoing, kind, name, method)


def _in_micro_batches(forward: Callable[..., Any], count: int, call: ModuleCall, draws_once: bool = False) -> Any:
    """The script takes the loss of the whole batch. So each micro-batch runs again in the backward pass, in turn.

    With `draws_once`, only the first moves torch's generator.
    """
    shares = []
    outputs = []
    for index, (share, (args, kwargs)) in enumerate(micro_batches((call.args, call.kwargs), count)):
        is_apart = draws_once and index > 0
        with torch.random.fork_rng(devices=[], enabled=is_apart):
            if is_apart:
                torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + index)
            outputs.append(checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False))
        shares.append(share)

    def join(*parts: Tensor) -> Tensor:
        if parts[0].dim():
            return torch.cat(parts)
        return torch.stack([share * part for share, part in zip(shares, parts, strict=True)]).sum()

    return map_tensors(join, *outputs)


def _splits_alike(call: ModuleCall, count: int) -> bool:
    """Returns whether micro-batches give the whole batch's output, apart from dropout."""
    module = call.module
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in module.modules()):
        return False
    forward = functools.partial(_call, module, call.is_direct)
    with _evaluating(module):
        whole = tensors_in([forward(*call.args, **call.kwargs)])
        try:
            joined = tensors_in([_in_micro_batches(forward, count, call)])
        except Exception:  # The first axis is not the batch's.
            return False
    if [x.shape for x in whole] != [x.shape for x in joined]:
        return False
    pairs = [(x.float(), y.float()) for x, y in zip(whole, joined, strict=True)]
    return all((x - y).norm() <= _SPLIT_ROUNDING * x.norm() for x, y in pairs)


def _draws_by_element(call: ModuleCall, count: int) -> bool:
    """Returns whether micro-batches move the generator, which also shuffles the data, as far as the whole batch does.

    Dropout draws once for each element on some CPUs, and once for each call on others.
    """
    forward = functools.partial(_call, call.module, call.is_direct)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        forward(*call.args, **call.kwargs)
        after_whole = torch.get_rng_state()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        _in_micro_batches(forward, count, call)
        return torch.equal(torch.get_rng_state(), after_whole)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    try:
        for layer in modes:
            layer.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training
