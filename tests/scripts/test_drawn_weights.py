"""Which of NumPy's draws leave a module's weights random in each run."""

import pickle
import sys
from contextlib import ExitStack

import numpy
import pytest
import torch
from torch import nn

from bench_runner.scripts.recording.inside.drawn_weights import DrawnWeights

pytestmark = pytest.mark.quick
OUR_SEED = 1234


def seeded_draw():
    numpy.random.seed(0)
    return numpy.random.randn(4, 8)


@pytest.mark.parametrize(
    ("seed_before_torch", "draw", "is_unseeded"),
    [
        (OUR_SEED, lambda: 0.02 * numpy.random.randn(4, 8), True),
        (OUR_SEED, lambda: numpy.random.uniform(-1, 1, 3), True),
        (0, lambda: numpy.random.default_rng().normal(size=(4, 8)), True),
        (OUR_SEED, lambda: numpy.random.default_rng(0).normal(size=(4, 8)), False),
        (OUR_SEED, seeded_draw, False),
        (0, lambda: numpy.random.randn(4, 8), False),
    ],
)
def test_weights_from_numpy_are_unseeded_unless_the_script_seeds_it(seed_before_torch, draw, is_unseeded, monkeypatch):
    monkeypatch.delitem(sys.modules, "numba", raising=False)  # which another test may have imported
    numpy.random.seed(seed_before_torch)
    with ExitStack() as undoing:
        drawn = DrawnWeights(OUR_SEED, undoing)
        assert drawn.are_in(nn.ParameterList([torch.tensor(draw(), dtype=torch.float32)])) == is_unseeded
        held = pickle.dumps((numpy.random.randn, numpy.random.default_rng()))
    assert b"bench_runner" not in held
