"""Each call of a varied workload goes to a program that was proven for its size, or else to the module."""

import pickle
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.context import Context
from bench_runner.backends.mode import Mode
from bench_runner.backends.program import Program
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.routing.build import build_for_workload
from bench_runner.backends.routing.edges import edge_calls
from bench_runner.backends.routing.trials import IndicesChecked
from bench_runner.backends.spec import ModeSpec
from bench_runner.backends.workload import Call, Workload
from bench_runner.core.errors import UsageError
from bench_runner.devices.cpu import Cpu
from bench_runner.portable import by_length, routing, shapes
from bench_runner.portable.by_length import Splitter
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import NotFast, Unsupported
from tests.harness import config_of

pytestmark = pytest.mark.quick


class Encoder(nn.Module):
    """Takes up to 32 positions, and pools over its mask."""

    def __init__(self, returns_padding=False):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 4)
        self.places = nn.Embedding(32, 4)
        self.returns_padding = returns_padding
        self.shapes_seen = ()

    def forward(self, ids, mask):
        self.shapes_seen += (tuple(ids.shape),)
        states = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        kept = states * mask[..., None]
        return {"states": states if self.returns_padding else kept, "mean": kept.sum(1) / mask.sum(1, keepdim=True)}


def texts(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return Call((torch.randint(1, 50, mask.shape) * mask, mask))


TEXTS = Workload([texts(5), texts(9, 3), texts(12), texts(4, 24, 4, 4, 5, 4)])


class AnySize(ModeSpec):
    takes_any_size = True
    mode: str = "any"


class Copying(Mode):
    """Its programs call the module, and count their calls. `is_wrong` says at which shapes they add one."""

    def __init__(self, is_wrong=lambda shape: False, narrow=lambda workload: workload.shapes, **keys):
        super().__init__(config_of().model_copy(update={"optimize": AnySize(**keys)}), "cpu")
        cache = ArtifactCache(Path("cache"), "test")
        self.context = Context(Cpu(), cache, cache, "code", None, lambda example: [], "")
        self.is_wrong = is_wrong
        self.narrow = narrow
        self.calls = 0

    def build(self, module, workload):
        def forward(*inputs):
            self.calls += 1
            return {name: x + self.is_wrong(inputs[0].shape) for name, x in module(*inputs).items()}

        program = Program(self.config, forward)
        program.shapes = self.narrow(workload)
        program.hand_over = lambda folder, write: Recipe(["model = model.forward"], takes_module=True)
        return program

    def is_fast(self, program, call):
        before = self.calls
        program(*call.tensors)
        return self.calls > before


def test_a_range_ties_the_axes_that_vary_together_and_keeps_its_conditions():
    seen = ShapeRange.around([[(1, 3, 32), (1, 32)], [(1, 3, 96), (1, 96)]])
    assert seen.describe() == "[1, 3, 32..96] and [1, 32..96]"
    even = ShapeRange(seen.axes, seen.bounds, ("size_0 % 2 == 0",))
    assert even.covers([(1, 3, 40), (1, 40)])
    for other in ([(1, 3, 41), (1, 41)], [(1, 3, 40), (1, 42)], [(2, 3, 40), (2, 40)], [(1, 3, 98), (1, 98)], [(1,)]):
        assert not even.covers(other)
    assert pickle.loads(pickle.dumps(even)) == even


def test_the_range_goes_from_1_to_somewhat_above_the_calls_as_far_as_the_model_takes_that():
    mode = Copying()
    program = build_for_workload(mode, Encoder(), TEXTS)
    assert program.columns() == {"proven_shapes": ["[1..9, 1..32]"], "fast_call_share": 1}
    assert mode.is_fast(program, texts(1))
    assert mode.is_fast(program, texts(32, 7))
    assert not mode.is_fast(program, texts(*[5] * 10))
    edges = {tuple(call.shapes[0]) for call in edge_calls(TEXTS, program.ranges[0])}
    assert edges == {(1, 5), (9, 5), (1, 1), (1, 32)}


@pytest.mark.parametrize(
    ("is_wrong", "proven"),
    [
        (lambda shape: shape[1] == 1, "[1..9, 2..32]"),
        (lambda shape: shape[1] > 30, "[1..9, 1..24]"),
        (lambda shape: shape[0] > 6, "[1..6, 1..32]"),
    ],
)
def test_sizes_at_which_a_program_is_wrong_go_to_the_module(is_wrong, proven):
    module = Encoder()
    program = build_for_workload(Copying(is_wrong), module, TEXTS)
    assert program.columns()["proven_shapes"] == [proven]
    for call in (texts(1), texts(32), texts(*[3] * 9)):
        torch.testing.assert_close(program(*call.tensors), module(*call.tensors))


def test_a_program_that_is_wrong_at_every_other_length_is_refused():
    workload = Workload([texts(length) for length in (4, 8, 12, 16)])
    with pytest.raises(Unsupported, match="another result"):
        build_for_workload(Copying(lambda shape: shape[1] % 2), Encoder(), workload)


def test_a_job_proves_a_program_once():
    build_for_workload(Copying(), Encoder(), TEXTS)
    mode = Copying()
    module = Encoder()
    assert build_for_workload(mode, module, TEXTS).columns()["proven_shapes"] == ["[1..9, 1..32]"]
    assert (mode.calls, module.shapes_seen) == (0, ())


def test_the_calls_that_one_graph_leaves_get_another():
    def to_one_side_of_10(workload):
        least, most = workload.shapes.bounds["size_0"]
        if workload.example.size < 10:
            return workload.shapes.with_bounds("size_0", least, 9)
        return workload.shapes.with_bounds("size_0", 10, most)

    workload = Workload([texts(length) for length in (3, 5, 7, 14, 16)])
    program = build_for_workload(Copying(narrow=to_one_side_of_10), Encoder(), workload)
    assert program.columns() == {"proven_shapes": ["[1, 1..9]", "[1, 10..24]"], "fast_call_share": 1}


def loaded(program, module):
    names = {"model": module, "folder": Path(), "shapes": shapes, "routing": routing, "by_length": by_length}
    exec("\n".join(program.hand_over(Path("artifact"), write=None).code), names)
    return names["model"]


def test_routes_send_sizes_to_eager_in_the_measurement_and_in_its_export():
    mode = Copying(routes=[{"from_size": 10, "mode": "eager"}, {"from_size": 100, "mode": "any"}])
    module = Encoder()
    program = build_for_workload(mode, module, TEXTS)
    assert [mode.is_fast(program, call) for call in TEXTS.calls] == [True, False, False, True]
    assert program.columns()["fast_call_share"] == 0.5

    exported = loaded(program, module)
    torch.testing.assert_close(exported(*TEXTS.calls[0].tensors), module(*TEXTS.calls[0].tensors))
    for call, is_by_choice in ((texts(12), True), (texts(*[20] * 10), False)):
        with pytest.raises(NotFast) as refusal:
            exported(*call.tensors)
        assert refusal.value.is_by_choice == is_by_choice


def test_the_same_mode_twice_has_a_program_for_each_range():
    workload = Workload([texts(length) for length in (3, 4, 14, 16)])
    module = Encoder()
    program = build_for_workload(Copying(routes=[{"from_size": 8, "mode": "any"}]), module, workload)
    assert program.columns()["proven_shapes"] == ["[1, 1..6]", "[1, 1..24]"]
    for call in workload.calls:
        torch.testing.assert_close(loaded(program, module)(*call.tensors), module(*call.tensors))


@pytest.mark.parametrize(
    ("mode", "routes"),
    [
        ("default", "[{from_size:8,mode:openvino}]"),
        ("openvino", "[{from_size:8,mode:compile}]"),
        ("openvino", "[{from_size:8,mode:onnx}]"),
        ("openvino", "[{from_size:8,mode:eager},{from_size:4,mode:openvino}]"),
    ],
)
def test_routes_that_cannot_be_measured_are_refused_when_planning(mode, routes):
    with pytest.raises(UsageError):
        config_of(f"optimize={mode}", f"optimize.routes={routes}")


def test_by_length_gives_the_same_results_from_fewer_positions():
    module = Encoder()
    program = build_for_workload(Copying(by_length=True), module, TEXTS)
    call = texts(3, 24, 4, 3, 23, 4, *[2] * 30)
    expected = module(*call.tensors)
    for forward in (program, loaded(program, module)):
        module.shapes_seen = ()
        torch.testing.assert_close(forward(*call.tensors), expected)
        assert sum(items * length for items, length in module.shapes_seen) < call.size / 5


def test_by_length_is_refused_where_it_changes_a_result_or_there_is_no_padding():
    with pytest.raises(Unsupported, match="changes this model's results"):
        build_for_workload(Copying(by_length=True), Encoder(returns_padding=True), TEXTS)
    with pytest.raises(Unsupported, match="padded"):
        build_for_workload(Copying(by_length=True), Encoder(), Workload([texts(3), texts(5, 5)]))


def test_groups_weigh_padding_against_the_cost_of_a_call_and_keep_gaps_and_empty_rows():
    mask = numpy.array([[1, 1, 0, 0, 0, 0], [1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]])
    groups = {cost: Splitter(0, 1, [2], [2], cost).groups([mask]) for cost in (0, 3, 20)}
    assert groups[0] == [([3], 1), ([0], 2), ([1], 4), ([2], 6)]
    assert groups[3] == [([3, 0], 2), ([1, 2], 6)]
    assert groups[20] == [([3, 0, 1, 2], 6)]
    doubled, total = Splitter(0, 1, [2], [2, 1], 0).around(lambda x: (2 * x, x.sum(1)))(mask)
    assert (doubled == 2 * mask).all()
    assert total.tolist() == [2, 2, 0, 1]


def test_a_model_with_a_state_and_a_mode_of_one_shape_are_refused():
    class Counting(Encoder):
        def forward(self, ids, mask):
            return {name: x * len(self.shapes_seen) for name, x in super().forward(ids, mask).items()}

    with pytest.raises(Unsupported, match="state"):
        build_for_workload(Copying(), Counting(), TEXTS)
    with pytest.raises(Unsupported, match="one shape"):
        build_for_workload(Mode(config_of("optimize=jit"), "cpu"), Encoder(), TEXTS)


def test_an_index_beyond_its_table_is_caught_before_the_kernel_runs():
    table = torch.ones(3, 2)
    index = torch.tensor([3])
    for look_up in (lambda: table[index], lambda: table.index_select(0, index), lambda: torch.embedding(table, index)):
        with IndicesChecked(), pytest.raises(IndexError, match="for a size of 3"):
            look_up()
