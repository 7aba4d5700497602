"""Switches dropout off for verifying training, since each mode and device draws its masks in a different way."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

_DROPOUT_RATE = re.compile(r"dropout(_p|_prob|_rate)?$")


@dataclass
class Dropout:
    """Whether the model had any dropout. A call of `functional.dropout` shows only once the model runs."""

    was_on: bool = False


def disable_dropout(module: nn.Module) -> Dropout:
    """Sets the module's dropout rates to zero, and replaces `functional.dropout` in the whole process."""
    dropout = Dropout()

    def no_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not torch.compiler.is_compiling():
            dropout.was_on |= bool(training and p)
        return input

    functional.dropout = no_dropout
    for layer in module.modules():
        names = ["dropout", "drop_prob", *filter(_DROPOUT_RATE.search, vars(layer))]
        if re.search("Dropout|StochasticDepth", type(layer).__name__):  # Elsewhere, p may be a norm's exponent.
            names.append("p")
        for name in names:
            rate = getattr(layer, name, None)
            if isinstance(rate, float):
                dropout.was_on |= rate > 0
                setattr(layer, name, 0.0)
    return dropout
