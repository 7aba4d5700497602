"""What compiled code needs around it to take inputs of many sizes: one layout, and no compiling after the warm-up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config

from bench_runner.portable.shapes import ShapeRange, Shapes
from bench_runner.portable.switches import attribute
from bench_runner.status import NotFast

Forward = Callable[..., Any]


def is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a copy of the tensor, cut or repeated to that shape."""
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x.clone()


def _layout(channels_last: bool) -> torch.memory_format:
    if channels_last:
        return torch.channels_last
    return torch.contiguous_format


def _laid_out(x: Tensor, channels_last: bool) -> Tensor:
    """A new tensor with the usual strides, also on axes of size 1. It shares the input's memory if it can."""
    layout = _layout(channels_last)
    x = x.contiguous(memory_format=layout)
    strides = torch.empty(x.shape, device="meta", memory_format=layout).stride()
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(
        x.untyped_storage(), x.storage_offset(), x.shape, strides
    )


def in_layout(forward: Forward, channels_last: Sequence[bool]) -> Forward:
    """Wraps machine code that would read any tensor as if it had the strides that it was compiled for."""
    layouts = list(map(_layout, channels_last))
    return lambda *inputs: forward(*[x.contiguous(memory_format=kind) for x, kind in zip(inputs, layouts, strict=True)])


class CompiledForRange:
    """A function from torch.compile, whose dynamic axes are those of a range.

    Its first call compiles all that the range needs. After that, a call that would compile again raises NotFast.
    """

    def __init__(
        self, compiled: Forward, shapes: ShapeRange, channels_last: Sequence[bool], warm_up: Sequence[Shapes] = ()
    ) -> None:
        """`warm_up` has the shapes of one call for each graph that torch.compile makes."""
        self._compiled = compiled
        self._dynamic = [[place for place, axis in enumerate(axes) if isinstance(axis, str)] for axes in shapes.axes]
        self._channels_last = channels_last
        self._warm_up = warm_up

    def __call__(self, *inputs: Tensor) -> Any:
        for shapes in self._warm_up:
            self.compile_for(*map(resized, inputs, shapes))
        self._warm_up = ()
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self._run(inputs)
        except RuntimeError as error:
            if "fail_on_recompile" not in str(error):
                raise
            raise NotFast("torch.compile would have to compile again for it") from error

    def compile_for(self, *inputs: Tensor) -> None:
        """Calls the function, and lets it compile."""
        with attribute(shape_config, "use_duck_shape", False):  # or two equal sizes would be taken for one
            self._run(inputs)

    def _run(self, inputs: Sequence[Tensor]) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            tensors = list(map(_laid_out, inputs, self._channels_last))
            for x, axes in zip(tensors, self._dynamic, strict=True):
                torch._dynamo.maybe_mark_dynamic(x, axes)
            return self._compiled(*tensors)
