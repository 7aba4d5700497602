"""Shows the operators that eager or scripted code runs, with the tensors that they get after autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench_runner.portable.outputs import tensors_in


class watching_operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, see: Callable[[Any, list[Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._see(operator, list(tensors_in([args, kwargs])))
        return operator(*_with_tensors(operator, args), **kwargs or {})


def _with_tensors(operator: Any, args: Any) -> list[Any]:
    """TorchScript holds numbers in tensors. They arrive here as plain numbers, which few operators take back."""
    declared = operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else ()
    wanted = {at for at, argument in enumerate(declared) if isinstance(argument.type, torch.TensorType)}
    return [torch.tensor(x) if at in wanted and isinstance(x, int | float) else x for at, x in enumerate(args)]
