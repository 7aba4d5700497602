"""The rewrites of a graph change what is computed, and never the result."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench_runner.backends.workload import Call, Workload
from tests.backends.graphs import Net, assert_same, cut_of, forward_of, graph_of, noise

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::FutureWarning")]
WIDTH = 4


def attend(net, x, **options):
    heads = [layer(x).view(x.shape[0], -1, 2, 2).transpose(1, 2) for layer in net.projections]
    attended = functional.scaled_dot_product_attention(*heads, **options)
    return net.norm(x + net.last(attended.transpose(1, 2).reshape(x.shape)))


def block(function):
    projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    return Net(function, projections=projections, last=nn.Linear(WIDTH, WIDTH), norm=nn.LayerNorm(WIDTH))


def rows_multiplied(forward, x):
    """How many positions went through linear layers."""
    rows = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.matmul.default and args[1].dim() == 2:
                rows.append(args[0].numel() // WIDTH)
            return function(*args, **kwargs or {})

    with Counting():
        forward(x)
    return sum(rows)


def causal(x):
    return torch.ones(x.shape[1], x.shape[1]).tril().bool()


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda net, x: attend(net, x)[:, 0], 2 * 10 + 2),
        (lambda net, x: attend(net, x, attn_mask=causal(x))[:, -1], 2 * 10 + 2),
        (lambda net, x: attend(net, x, is_causal=True)[:, 2], 3 * 10 + 1),
        (lambda net, x: net.last(x.softmax(1)).transpose(0, 1)[1:3], 2),
        (lambda net, x: net.last(x).softmax(1)[:, 0], 10),
        (lambda net, x: (lambda y: y[:, 0] + y[:, 1])(net.last(x)), 10),
        (lambda net, x: (lambda y: (y, y[:, 0]))(net.last(x)), 10),
        (lambda net, x: (lambda y: (y @ y.transpose(1, 2))[:, 0])(net.last(x)), 10),
        (lambda net, x: net.last(x).reshape(x.shape[0], WIDTH, -1)[:, :, 0], 10),
    ],
    ids=["first", "last", "causal", "slice", "mixed", "two", "returned", "both sides", "reshaped"],
)
def test_only_the_positions_that_are_read_are_computed(function, rows):
    module = block(function)
    workload = noise((1, 6, WIDTH), (1, 10, WIDTH), (1, 7, WIDTH))
    graph = graph_of(module, workload)
    forward = forward_of(graph, cut_of(graph))
    assert_same(forward, module, workload.calls)
    assert rows_multiplied(forward, torch.randn(1, 10, WIDTH)) == rows


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_repeated_mask_stays_small_and_a_query_that_sees_nothing_gives_zeros(is_additive):
    def masked(net, x, keys):
        positions = torch.arange(x.shape[1])
        mask = keys[torch.arange(x.shape[0]).view(-1, 1, 1, 1), positions.view(1, 1, 1, -1)]
        mask = mask & (positions.view(1, 1, -1, 1) >= 0)
        return attend(net, x, attn_mask=torch.where(mask, 0, -math.inf) if is_additive else mask)

    module = block(masked)
    call = Call((torch.randn(3, 5, WIDTH), torch.arange(5) < torch.tensor([[5], [2], [1]])))
    graph = graph_of(module, Workload([call]))
    cut = cut_of(graph)
    calls = [call] if is_additive else [call, Call((call.tensors[0], torch.zeros(3, 5).bool()))]
    assert_same(forward_of(graph, cut), module, calls)
    (attention,) = [node for node in cut.parts[0].module.graph.nodes if "attention" in str(node.target)]
    assert attention.args[3].meta["val"].shape == (3, 1, 1, 5)


def test_an_index_that_changes_the_order_is_no_reshape():
    module = block(lambda net, x: net.last(x[torch.arange(WIDTH).view(1, -1), torch.arange(WIDTH).view(-1, 1)]))
    workload = noise((WIDTH, WIDTH))
    graph = graph_of(module, workload)
    assert_same(forward_of(graph, cut_of(graph)), module, workload.calls)


def test_calls_that_onnx_lacks_are_written_with_others():
    def function(net, x):
        y = net.up(x)
        signs = (y > 0) & (y < 1) | (y < -1)
        return y.var((1, 2), correction=0), y.std(), 1 - y.square(), signs, functional.adaptive_avg_pool2d(y, 1)

    module = Net(function, up=nn.ConvTranspose2d(2, 4, 3, stride=(2, 1), padding=1, output_padding=(1, 0), groups=2))
    workload = noise((2, 2, 5, 4))
    graph = graph_of(module, workload)
    cut = cut_of(graph)
    assert_same(forward_of(graph, cut), module, workload.calls)
    names = {str(node.target).split(".")[1] for node in cut.parts[0].module.graph.nodes if "aten" in str(node.target)}
    assert names.isdisjoint({"var", "std", "rsub", "square", "__and__", "conv_transpose2d", "adaptive_avg_pool2d"})
