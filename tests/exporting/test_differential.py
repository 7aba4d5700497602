"""A few of the cases that `make bench-accuracy` runs by the hundred."""

from types import SimpleNamespace

import pytest
import torch

from tests.exporting.differential import differences, each_mode
from tests.exporting.generated import Generated, compare, example

BLOCKS = ["embedding", "causal", "scatter_mean", "masked_mean", "skips", "top"]


@each_mode
@pytest.mark.slow
def test_an_export_never_differs_silently(sweep, cli, warm_compiler, mode):
    found = differences(sweep, cli, mode, BLOCKS, range(60))
    assert found.get("silent") == [], found
    assert found["counts"]["fast"] >= 15 and found["counts"]["raised"] <= 10


@pytest.mark.quick
def test_the_cases_show_up_a_bare_trace():
    traced = torch.jit.trace(Generated(BLOCKS).eval(), example(2))
    traced.runner = SimpleNamespace(unproven_calls=0)
    assert any("another value of skips" in line for line in compare(traced, BLOCKS, range(60))["silent"])
