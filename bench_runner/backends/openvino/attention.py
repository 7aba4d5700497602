"""Writes attention in the form that OpenVINO turns into one kernel, with the transposes around it.

Each node costs OpenVINO some microseconds for every new shape, and the exporter's form has a dozen that only move axes.
"""

from pathlib import Path

import numpy

from bench_runner.backends.runtime.attention import HEADS_LAST, Attention, axes_of, with_rewritten_attention
from bench_runner.backends.runtime.graph_edits import Inserter, only_user, replace_value


def with_plain_attention(file: Path) -> Path:
    """Returns the graph to load in place of this one."""
    return with_rewritten_attention(file, "plain", _write_plainly)


def _write_plainly(attention: Attention) -> bool:
    add = Inserter(attention.softmax)
    keys = attention.keys.value
    if attention.keys.order == HEADS_LAST:
        keys = add("Transpose", keys, perm=(0, 1, 3, 2))
    scores = add("MatMul", attention.queries.value, add("Mul", keys, add.constant(numpy.float32(attention.scale))))
    if attention.mask is not None:
        scores = add("Add", scores, attention.mask)
    result = add("MatMul", add("Softmax", scores, axis=-1), attention.values.value)

    # What zeroes the queries that see no key would stand between the kernel and its last transpose.
    zeroing = only_user(attention.result, "Mul")
    transposing = zeroing and only_user(zeroing.outputs[0], "Transpose")
    if zeroing and transposing:
        factor = zeroing.inputs[1]
        order = transposing.attributes["perm"].as_ints()
        if factor and factor is not attention.result and len(axes_of(factor)) == len(order):
            moved = add("Mul", add("Transpose", result, perm=order), add("Transpose", factor, perm=order))
            replace_value(transposing.outputs[0], moved)
            return True
    replace_value(attention.result, result)
    return True
