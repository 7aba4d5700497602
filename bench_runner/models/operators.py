"""Shows the operators that eager or scripted code runs, with the tensors that they get after autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench_runner.portable.outputs import tensors_in


class watching_operators(TorchDispatchMode):
    """A context in which `on_operator` is called with each operator and its tensors, before the operator runs."""

    supports_higher_order_operators = True

    def __init__(self, on_operator: Callable[[Any, list[Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_operator = on_operator

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._on_operator(operator, list(tensors_in([args, kwargs])))
        return operator(*_numbers_as_tensors(operator, args), **(kwargs or {}))


def _numbers_as_tensors(operator: Any, args: Any) -> list[Any]:
    """The arguments, with a tensor for each number where the operator declares a tensor.

    TorchScript holds numbers in tensors. They arrive here as plain numbers, which few operators take back.
    """
    arguments = list(args)
    if isinstance(operator, torch._ops.OpOverload):
        for index, (declared, value) in enumerate(zip(operator._schema.arguments, args, strict=False)):
            if isinstance(declared.type, torch.TensorType) and isinstance(value, int | float):
                arguments[index] = torch.tensor(value)
    return arguments
