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
    calls: Counter[tuple[float, int]] = field(default_factory=Counter)  # by their rate and their number of values
    other_draws: int = 0  # random numbers from other operators, which may be dropout that was written by hand

    def difference_from(self, reference: "DropoutCalls") -> str | None:
        """None if there is none, or if the two are written too differently to tell."""
        if self.other_draws != reference.other_draws or not (self.calls and reference.calls):
            return None
        ours, theirs = (sorted({rate for rate, _ in side.calls}) for side in (self, reference))
        if ours != theirs:
            return f"it drops at the rates {ours}, and eager fp32 at {theirs}"
        if self.calls < reference.calls or self.calls > reference.calls:
            return f"it applies dropout {self.calls.total()} times, and eager fp32 {reference.calls.total()} times"
        return None


class ListingDropout(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found = DropoutCalls()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        is_repeated = torch._C._current_graph_task_id() != -1  # by checkpointing, in the backward pass
        if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and not is_repeated:
            defaults = {one.name: one.default_value for one in operator._schema.arguments}
            self._note(operator.__name__, defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {}), result)
        return result

    def _note(self, name: str, given: dict[str, Any], result: Any) -> None:
        count = next((x.numel() for x in tree_leaves(result) if isinstance(x, Tensor)), 0)
        if "dropout_p" in given and "query" in given:  # fused attention
            rate, count = given["dropout_p"], given["query"].shape[:-1].numel() * given["key"].shape[-2]
        elif name.startswith("native_dropout"):
            rate = given["p"]
        elif name in ("bernoulli_.float", "bernoulli.p"):
            rate = 1 - given["p"]
        else:
            self.found.other_draws += count
            return
        if rate:
            self.found.calls[round(rate, 6), count] += 1
