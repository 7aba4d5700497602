"""The floating-point operations of products, convolutions, attention, RNNs and FFTs. A multiply-add is two.

The watcher uses these inside a script, so this module imports only the standard library.
"""

import math
import re
from collections.abc import Iterable, Sequence

Shape = Sequence[int]

# The names of operators that do such work, with or without a formula. All others are about element-wise.
HEAVY = re.compile(
    r"fft|stft|rnn|lstm|gru|attention|transformer|conv(?!ert)|linear$|matmul|mm$|mv$|dot$|addr$|cdist|linalg_(?!vector_norm)"
)


def convolution(x: Shape, weight: Shape, output: Shape, is_transposed: bool) -> int:
    """The weights are applied once at each position of the output, or of the input if transposed."""
    positions = x if is_transposed else output
    return 2 * x[0] * math.prod(positions[2:]) * math.prod(weight)


def attention(query: Shape, key: Shape, value: Shape) -> int:
    """The scores, and the weighted sum. A mask saves nothing, as in torch's formula for a GPU."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def attention_backward(query: Shape, key: Shape, value: Shape) -> int:
    """The scores again, and two gradients for each of the two products."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


def rnn(x: Shape, weights: Iterable[Shape]) -> int:
    """Each matrix is applied once to each position. Biases are left out."""
    return 2 * math.prod(x[:-1]) * sum(math.prod(shape) for shape in weights if len(shape) == 2)


def fft(signal: Shape, axes: Iterable[int], is_real: bool) -> int:
    """By the usual convention, 5 N log2 N for complex numbers, and half of that for real ones."""
    factor = 2.5 if is_real else 5
    return int(factor * math.prod(signal) * math.log2(math.prod(signal[axis] for axis in axes)))
