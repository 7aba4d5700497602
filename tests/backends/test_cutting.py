"""A graph that is cut, with its parts run by torch itself, must do what the model does."""

import copy
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from bench_runner.backends.artifact_cache import ArtifactCache, digest_of_weights
from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.cutting import Cutter
from bench_runner.backends.workload import Workload
from bench_runner.config.precision import Precision
from bench_runner.portable.outputs import named_values
from bench_runner.status import DataDependentBranch, Unsupported
from tests import exported_models as models
from tests.backends.graphs import Net

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::FutureWarning")]


def line_of(mark):
    lines = Path(models.__file__).read_text().splitlines()
    return f"exported_models.py:{1 + next(at for at, line in enumerate(lines) if line.endswith(f'# {mark}'))}"


def cut_up(module, x):
    """From the shelf, as a later process has it."""
    export, _ = reversed(
        [
            CachedGraph(ArtifactCache(Path("cache"), "a"), "model", module, Workload.of_tensors([x]), Precision())
            for _ in range(2)
        ]
    )
    cut = Cutter(export.program).cut(())
    forward = cut.glue.around([part.module for part in cut.parts])
    return cut, lambda x: export.form.rebuild(forward(x))


@pytest.mark.parametrize("name", ["Spectral", "Asserts", "Remembers", "Nested", "Draws"])
@torch.no_grad()
def test_consecutive_calls_on_other_inputs(name):
    module = getattr(models, name)().eval()
    untouched = copy.deepcopy(module)
    _, forward = cut_up(module, torch.randn(3, 16))
    for seed in range(3):
        sides = []
        for side in (forward, untouched):
            torch.manual_seed(seed)
            output = side(x := torch.randn(3, 16))
            sides.append(dict(named_values(output)) | {"input afterwards": x, "type": torch.tensor(id(type(output)))})
        torch.testing.assert_close(*sides)


def test_complex_values_stay_in_torch_and_say_where_they_come_from():
    cut, _ = cut_up(models.Spectral().eval(), torch.randn(3, 16))
    assert [list(part.layers.values()) for part in cut.parts] == [["layer"], ["last"]]
    assert cut.in_torch["aten.fft_rfft"].endswith(line_of("SPECTRAL"))


@pytest.mark.parametrize(
    ("arguments", "shape", "convolutions"),
    [
        ({}, (3, 4, 16), 2),
        ({"axis": -2, "bias": False}, (3, 4, 16), 2),
        ({"axis": 2}, (3, 4, 16), 1),
        ({"axis": 1}, (4, 16), 1),
        ({"axis": -2}, (4, 16), 1),
        ({"groups": 2}, (3, 4, 16), 1),
        ({"is_reused": True}, (3, 4, 16), 1),
    ],
)
@torch.no_grad()
def test_a_gated_convolution_is_halved_only_where_that_gives_the_same(arguments, shape, convolutions):
    module = models.Gated(**arguments).eval()
    cut, forward = cut_up(module, torch.randn(shape))
    torch.testing.assert_close(forward(x := torch.randn(shape)), module(x))
    (part,) = cut.parts
    assert sum("conv" in str(node.target) for node in part.module.graph.nodes if node.args) == convolutions
    assert set(part.layers.values()) == {"layer"}


def test_a_branch_that_was_baked_in_is_never_taken_wrongly():
    module = models.Branches().eval()
    _, forward = cut_up(module, torch.ones(1, 16))
    torch.testing.assert_close(forward(x := torch.full((1, 16), 2.0)), module(x))
    with pytest.raises(Unsupported, match=line_of("BRANCH")):
        forward(-x)


def test_the_models_assertions_still_hold():
    _, forward = cut_up(models.Asserts().eval(), torch.ones(1, 16))
    with pytest.raises((AssertionError, Unsupported), match=r"exported_models\.py"):
        forward(torch.full((1, 16), 101.0))


def reads_its_weights(net, x):
    assert net.layer.weight.data_ptr()
    kept = net.chosen.data.cpu().numpy().nonzero()[0].tolist()
    return net.layer(x.data)[:, kept] * net.layer.bias.data.norm() + net.after(net.empty(x))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@torch.no_grad()
def test_what_python_reads_from_parameters_is_constant_and_empty_tensors_are_in_no_part():
    layers = {"layer": nn.Linear(4, 4), "empty": nn.Linear(4, 0), "after": nn.Linear(0, 2)}
    module = Net(reads_its_weights, chosen=nn.Parameter(torch.tensor([0.0, 1, 0, 1])), **layers)
    cut, forward = cut_up(module, torch.randn(3, 4))
    torch.testing.assert_close(forward(x := torch.randn(3, 4)), module(x))
    assert cut.whole and set(cut.parts[0].layers.values()) == {"layer"}


@torch.no_grad()
def test_a_comparison_of_tensors_is_assumed_and_tested():
    module = Net(lambda net, x: x * (torch.equal(x, x) + 2 * torch.equal(x, x[:1]) + 4 * torch.equal(x, x.abs())))
    _, forward = cut_up(module, torch.ones(2, 4))
    torch.testing.assert_close(forward(x := torch.rand(2, 4)), 5 * x)
    with pytest.raises(DataDependentBranch):
        forward(-x)


@torch.no_grad()
def test_a_count_of_values_that_tracing_took_for_a_size_is_still_asserted():
    def scales_by_count(net, x):
        count = (x > 0).sum().item()
        torch._check(count == x.numel())
        return net.layer(x) * count

    module = Net(scales_by_count, layer=nn.Linear(4, 4))
    _, forward = cut_up(module, torch.ones(2, 4))
    torch.testing.assert_close(forward(x := torch.rand(2, 4)), module(x))
    with pytest.raises((RuntimeError, DataDependentBranch)):
        forward(x - x.mean())


def test_a_failure_names_the_operator_and_the_line():
    with pytest.raises(Unsupported, match=rf"Tensor\.numpy at .*{line_of('NUMPY')} cannot be exported"):
        cut_up(models.ThroughNumpy().eval(), torch.ones(1, 16))


def test_weights_that_differ_only_in_order_are_told_apart():
    one = models.Layer()
    other = copy.deepcopy(one)
    assert digest_of_weights(one) == digest_of_weights(other)
    other.layer.weight.data = other.layer.weight.data.flip(0)
    assert digest_of_weights(one) != digest_of_weights(other)


def test_the_cache_keeps_nothing_of_a_failure_and_drops_what_is_old_when_the_disk_fills(monkeypatch):
    cache = ArtifactCache(Path("cache"), "a")
    with pytest.raises(ZeroDivisionError):
        cache.get("broken", lambda folder: {"size": 1 / (folder / "file").write_bytes(b"")})
    for name in ("old", "new"):
        cache.get(name, lambda folder: {"size": (folder / "file").write_bytes(bytes(1000))})
    os.utime("cache/old", (0, 0))
    monkeypatch.setattr("bench_runner.backends.artifact_cache._MOST_OF_DISK", 0)
    cache.get("newest", lambda _: None)
    assert sorted(path.name for path in cache.folder.iterdir()) == ["new", "newest"]
