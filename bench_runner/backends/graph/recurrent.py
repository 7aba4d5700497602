"""Keeps an LSTM or a GRU as one call of any length while it is traced.

To find the result's shape, PyTorch would trace a step for each position, which is slow and fixes the length.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten
_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


def _output(x: Tensor, state: Tensor, options: Sequence[Any]) -> Tensor:
    *_, is_bidirectional, is_batch_first = options
    width = state.shape[-1] * (2 if is_bidirectional else 1)
    if is_batch_first:  # It is computed time first.
        return x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
    return x.new_empty(x.shape[0], x.shape[1], width)


def _lstm(x: Tensor, states: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    return _output(x, states[0], options), *(x.new_empty(state.shape) for state in states)


def _gru(x: Tensor, state: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return _output(x, state, options), x.new_empty(state.shape)


@contextmanager
def whole_recurrent_layers(only_in_onnx: bool = False) -> Iterator[None]:
    """Within it, these layers give fake tensors only their shapes. So nothing may decompose them there.

    `only_in_onnx` leaves out the plain RNNs, which the ONNX converter does decompose.
    """
    layers = {aten.lstm.input: _lstm, aten.gru.input: _gru}
    if not only_in_onnx:
        layers |= {aten.rnn_tanh.input: _gru, aten.rnn_relu.input: _gru}
    with ExitStack() as stack:
        for operator, shapes_only in layers.items():
            stack.enter_context(patch.dict(operator.py_kernels, {_KEY: shapes_only}))
            stack.enter_context(patch.dict(decomposition_table, {operator: shapes_only}))
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
        yield
