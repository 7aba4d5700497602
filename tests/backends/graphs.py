"""Captures and cuts small models in the test's own process."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.cutting import Cutter
from bench_runner.backends.workload import Call, Workload
from bench_runner.config.precision import Precision
from bench_runner.portable.outputs import named_values


class Net(nn.Module):
    """A model whose `forward` is a function of the model itself and its inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def noise(*shapes):
    """A workload with one call of each shape."""
    return Workload([Call((torch.randn(shape),)) for shape in shapes])


def graph_of(module, workload, cache=None):
    cache = cache or ArtifactCache(Path(tempfile.mkdtemp(dir=".")), "test")
    return CachedGraph(cache, "model", module, workload, Precision())


def cut_of(graph):
    return Cutter(graph.program, graph.shapes).cut(())


def forward_of(graph, cut, runs=None):
    """The cut model. Torch itself runs its parts, unless `runs` do."""
    forward = cut.glue.around(runs or [part.module for part in cut.parts])
    return lambda *inputs: graph.form.rebuild(forward(*inputs))


@torch.no_grad()
def assert_same(forward, module, calls):
    for call in calls:
        actual = dict(named_values(forward(*call.tensors)))
        torch.testing.assert_close(actual, dict(named_values(module(*call.tensors))))
