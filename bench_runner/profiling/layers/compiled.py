"""Recognises compiled code, without importing dynamo."""

import sys

from torch import nn


def is_compiled(module: nn.Module) -> bool:
    """Returns whether torch.compile was applied to this very module, or to its `forward`."""
    if module._compiled_call_impl is not None:
        return True
    return is_compiled_function(getattr(module, "forward", None))


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def compilations() -> int:
    """Returns how many frames torch.compile has compiled so far."""
    utils = sys.modules.get("torch._dynamo.utils")
    counters = getattr(utils, "counters", {})
    return counters.get("frames", {}).get("total", 0)


def may_compile() -> bool:
    """Returns whether torch.compile has wrapped anything, even if that has not run yet."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return any(callable(backend) for backend in getattr(eval_frame, "cached_backends", {}).values())
