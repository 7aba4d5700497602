"""Watching changes nothing that dynamo does."""

import pytest
import torch
from torch import nn

from tests.profiling.watching import spend, watch

pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        return self.embed(x.to(torch.float32)).cpu()

    def embed(self, x):
        return self.layers(x)


def as_module(net, optimizer, backend):
    return torch.compile(net, backend=backend, fullgraph=True)


def in_place(net, optimizer, backend):
    net.compile(backend=backend, fullgraph=True)
    return net


def as_forward(net, optimizer, backend):
    net.forward = torch.compile(net.forward, backend=backend, fullgraph=True)
    return net


def as_function(net, optimizer, backend):
    kept = net.forward
    return torch.compile(lambda x: net(x) + net.embed(x) + kept(x), backend=backend, fullgraph=True)


def as_whole_step(net, optimizer, backend):
    @torch.compile(backend=backend)
    def step(x):
        optimizer.zero_grad()
        net(x).to("cpu").sum().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("compiled", [as_module, in_place, as_forward, as_function, as_whole_step])
def test_the_graphs_are_the_same_and_the_calls_count(compiled):
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
        return graph.forward

    def script():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        net = Net()
        run = compiled(net, torch.optim.SGD(net.parameters()), backend)
        for _ in range(4):
            run(torch.ones(2, 4))
            spend(1)
        graphs.append(sum(torch._dynamo.utils.counters["graph_break"].values()))

    script()
    unwatched = graphs.copy()
    graphs.clear()
    profile = watch(script)
    assert graphs == unwatched
    assert len(graphs) > 1
    assert (profile.steps, profile.modules[0].name, profile.modules[0].calls) == (4, "Net", 4)


def test_an_export_is_no_call():
    def script():
        net = Net()
        for strict in (False, torch.__version__ >= "2.10"):  # torch 2.9's strict export refuses a hooked method.
            torch.export.export(net, (torch.ones(2, 4),), strict=strict)
        for _ in range(2):
            net(torch.ones(2, 4))
            spend(1)

    assert [module.calls for module in watch(script).modules] == [2]
