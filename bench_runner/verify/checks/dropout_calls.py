"""Lists the dropout that an eager step applies. Among many layers, one that is missing hardly shows in the output."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass
class DropoutCalls:
    """The dropout of one step."""

    calls: Counter[tuple[float, int]] = field(default_factory=Counter)  # by their rate and their number of values
    other_draws: int = 0  # random numbers from other operators, which may be dropout that was written by hand

    @property
    def rates(self) -> list[float]:
        return sorted({rate for rate, _ in self.calls})

    def difference_from(self, reference: "DropoutCalls") -> str | None:
        """Describes how the two differ. None if they do not, or are written too differently to tell."""
        if self.other_draws != reference.other_draws or not (self.calls and reference.calls):
            return None
        if self.rates != reference.rates:
            return f"it drops at the rates {self.rates}, and eager fp32 at {reference.rates}"
        # One side has all of the other's calls, and more. Calls that merely have other sizes may be a rewrite.
        if self.calls < reference.calls or self.calls > reference.calls:
            return f"it applies dropout {self.calls.total()} times, and eager fp32 {reference.calls.total()} times"
        return None


class DropoutRecorder(TorchDispatchMode):
    """While it is active, it adds each operator that draws random numbers to `found`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found = DropoutCalls()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        is_repeated = torch._C._current_graph_task_id() != -1  # by checkpointing, in the backward pass
        if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and not is_repeated:
            defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
            positional = dict(zip(defaults, args, strict=False))
            self._note(operator.__name__, defaults | positional | (kwargs or {}), result)
        return result

    def _note(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        count = next((x.numel() for x in tree_leaves(result) if isinstance(x, Tensor)), 0)
        if "dropout_p" in arguments and "query" in arguments:  # fused attention
            rate = arguments["dropout_p"]
            count = arguments["query"].shape[:-1].numel() * arguments["key"].shape[-2]
        elif name.startswith("native_dropout"):
            rate = arguments["p"]
        elif name in ("bernoulli_.float", "bernoulli.p"):
            rate = 1 - arguments["p"]
        else:
            self.found.other_draws += count
            return
        if rate:
            self.found.calls[round(rate, 6), count] += 1
