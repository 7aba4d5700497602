"""A module's digest changes with all that it computes with, and with nothing else."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from bench_runner.scripts.recording.content import digest_of_content

pytestmark = pytest.mark.quick


def holding(value):
    module = nn.Identity()
    module.held = value
    return module


def traced(scale):
    return torch.jit.trace(lambda x: x * torch.full((2,), scale), torch.ones(2))


def closure(scale):
    return lambda x: x * scale


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (holding, torch.relu, torch.tanh),
        (holding, re.compile("a"), re.compile("b")),
        (holding, partial(torch.add, alpha=1), partial(torch.add, alpha=2)),
        (holding, lambda x: x + 1, lambda x: x - 1),
        (holding, torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (holding, {"a": [1, 2]}, {"a": [2, 1]}),
        (closure, 1, 2),
        (traced, 1.0, 2.0),
        (nn.LeakyReLU, 0.1, 0.2),
        (lambda slope: torch.jit.script(nn.LeakyReLU(slope)), 0.1, 0.2),
        (lambda slope: torch.fx.symbolic_trace(nn.Sequential(nn.LeakyReLU(slope))), 0.1, 0.2),
    ],
)
def test_what_changes_a_result_changes_the_digest(make, first, second):
    digests = [digest_of_content(make(value), None) for value in (first, first, second)]
    assert digests[0] == digests[1] != digests[2]


def test_folders_and_the_order_of_keys_are_no_content():
    here = holding({"file": Path("/here/net.pt"), "name": "/here/net.pt"})
    there = holding({"name": "/some/where/net.pt", "file": Path("/some/where/net.pt")})
    assert digest_of_content(here, None) == digest_of_content(there, None)
