"""The measured ceilings, and what is made of the inspected steps' costs."""

import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from bench_runner.profiling.layers.ceilings import DeviceRates, measure_rates
from bench_runner.profiling.layers.costs import WAITING, Cost, InspectedStep, Observed, Runtime
from bench_runner.profiling.layers.roofline import describe_layers
from bench_runner.profiling.layers.sampling import Schedule
from bench_runner.profiling.layers.timeline import GpuKernel, GpuTimeline
from bench_runner.profiling.profile import Bound, ModuleProfile, Phase
from tests.harness import ROOT

RUNTIME = Runtime(
    python=sys.executable,
    torch_folder=str(Path(torch.__file__).parents[1]),
    environment={},
    cores=[],
    threads=1,
)
RATES = DeviceRates(flops_per_s={"float32": 100.0}, bytes_per_s=10.0, cache_bytes_per_s=40.0, new_bytes_per_s=5.0)


def kernel(name, time_s, flops=0.0, moved=0.0, **fields):
    cost = Cost(module="Net", name=name, kind="Layer", is_backward=False, category="product", operator="aten::mm")
    cost = replace(cost, device="cpu", dtype="float32", time_s=time_s, flops=flops, bytes=moved)
    return replace(cost, **fields)


def python(name, time_s):
    return kernel(name, time_s, category="python", operator="", device="", dtype="")


def describe(steps, forward_s, is_typical=True, ranks=1, runtime=RUNTIME, measure=None, backward_s=0.0):
    """`steps` has the costs of each inspected step of 20, by its index."""
    typical_for = ["Net"] if is_typical else []
    inspected = [InspectedStep(index=index, typical_for=typical_for, costs=costs) for index, costs in steps.items()]
    observed = asdict(Observed(runtime=runtime, steps=20, inspected=inspected, obstacle=None))
    module = ModuleProfile(
        name="Net",
        method="forward",
        file="script.py",
        line=1,
        parameters=1,
        calls=20,
        shapes=[],
        distinct_shapes=1,
        time_s=20 * forward_s,
        share=1.0,
    )
    phases_s = {Phase.FORWARD: forward_s, Phase.BACKWARD: backward_s}
    measure = measure or (lambda _, dtypes: dict.fromkeys(dtypes, RATES))
    return describe_layers([observed] * ranks, [module], phases_s, measure)


def test_the_ceilings_are_measured_in_each_type_that_the_device_has():
    (rates,) = measure_rates(RUNTIME, {"cpu": ["float32", "int8", "nonsense"]}, seconds=0.1).values()
    assert set(rates.flops_per_s) == {"float32", "int8"}
    # Any core of this century, also a busy one
    assert 1e8 < rates.flops_per_s["float32"] < 1e13
    assert 1e6 < rates.new_bytes_per_s <= rates.bytes_per_s <= rates.cache_bytes_per_s < 1e13


def test_without_ceilings_the_layers_keep_their_times_and_work():
    runtime = replace(RUNTIME, python="/no/such/python")
    report = describe({2: [kernel("a", 1, flops=50), python("b", 1)]}, 2, runtime=runtime, measure=measure_rates)
    first, second = report.layers
    assert (first.forward_s, first.flops, first.compute_share, first.bound) == (1, 50, None, None)
    assert (second.bound, report.ceilings, report.utilisation) == (Bound.PYTHON, [], None)
    assert "/no/such/python" in report.notes[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flops", "moved", "compute_share", "bandwidth_share", "bound"),
    [
        (80, 2, 0.8, 0.2, Bound.ARITHMETIC),
        (10, 9, 0.1, 0.9, Bound.MEMORY),
        (10, 20, 0.1, 0.5, Bound.MEMORY),  # from a cache
        (90, 20, 0.9, 0.5, Bound.ARITHMETIC),  # Main memory would have been the bound.
        (200, 2, 1.0, 0.2, Bound.ARITHMETIC),  # as with Winograd
        (1, 1, 0.01, 0.1, Bound.ARITHMETIC),  # far slower than memory explains, as random numbers are
        (0, 1, 0.0, 0.1, Bound.MEMORY),
        (0.9, 0.01, 0.009, 0.001, Bound.NEITHER),  # as when threads wait for a core
        (0.01, 0.1, 0.0001, 0.01, Bound.NEITHER),
        (0, 0.1, 0.0, 0.01, Bound.NEITHER),
    ],
)
def test_shares_and_bound_of_a_second(flops, moved, compute_share, bandwidth_share, bound):
    report = describe({2: [kernel("a", 1, flops, moved)]}, forward_s=1)
    (layer,) = report.layers
    assert (layer.compute_share, layer.bandwidth_share) == pytest.approx((compute_share, bandwidth_share))
    assert layer.bound is bound
    assert report.utilisation == pytest.approx(compute_share)


@pytest.mark.quick
def test_a_type_without_a_ceiling_has_no_share():
    (layer,) = describe({2: [kernel("a", 1, flops=50, moved=1, dtype="float16")]}, forward_s=1).layers
    assert (layer.flops, layer.dtype, layer.compute_share, layer.bound) == (50, "float16", None, None)


@pytest.mark.quick
def test_steps_of_one_size_keep_their_work_and_leave_out_the_first():
    steps = {0: [kernel("a", 9, flops=30), python("b", 9)], 2: [kernel("a", 3, flops=30), python("b", 1)]}
    first, second = describe(steps, forward_s=2).layers
    assert (first.forward_s, first.flops, second.forward_s) == (1.5, 30, 0.5)


@pytest.mark.quick
def test_steps_of_many_sizes_keep_their_rates():
    steps = {2: [kernel("a", 1, flops=30)], 7: [kernel("a", 5, flops=250)]}
    (layer,) = describe(steps, forward_s=2, is_typical=False).layers
    assert layer.forward_s == pytest.approx(2)
    assert layer.compute_share == pytest.approx((5 * 30 + 15 * 250) / (5 * 1 + 15 * 5) / 100)


@pytest.mark.quick
def test_a_pause_of_the_process_is_no_layers_time():
    calm = [kernel("a", 8, flops=400), kernel("b", 1, flops=50), python("b", 0.1)]
    paused = [*calm[:2], python("b", 5)]
    second = describe({0: calm, 2: paused}, forward_s=9.1, is_typical=False).layers[1]
    assert second.bound is Bound.ARITHMETIC and second.python_s < 0.2


@pytest.mark.quick
def test_time_that_no_step_shows_is_not_spread_over_the_layers():
    unseen, seen = describe({2: [kernel("a", 1, flops=30)]}, forward_s=1, backward_s=2).layers
    assert (unseen.backward_s, unseen.flops, unseen.bound, seen.backward_s) == (2, None, None, 0)


@pytest.mark.quick
def test_several_ranks_are_told_what_the_ceiling_means():
    steps = {2: [kernel("a", 1, flops=30)]}
    assert (len(describe(steps, 1).notes), len(describe(steps, 1, ranks=2).notes)) == (0, 1)


@pytest.mark.quick
def test_a_gpus_kernels_keep_their_times():
    steps = {2: [kernel("a", 1, flops=30, device="cuda:0"), python("a", 6)]}
    report = describe(steps, forward_s=4)
    assert (report.layers[0].forward_s, report.layers[0].python_s) == (4, 3)
    assert [(ceilings.device, ceilings.threads) for ceilings in report.ceilings] == [("cuda:0", None)]


@pytest.mark.quick
def test_the_host_costs_time_only_while_the_gpu_is_idle():
    second = 10**9
    spans = [(10, 20), (15, 30), (40, 50)]  # on two streams
    timeline = GpuTimeline(GpuKernel(start * second, end * second, 7, "cuda:0") for start, end in spans)
    idle_s = [timeline.idle_s(start * second, end * second) for start, end in [(0, 25), (25, 45), (32, 35), (45, 60)]]
    assert idle_s == [0, 10, 3, 10]
    assert (len(timeline.launched_by(7)), timeline.launched_by(8)) == (3, [])


def test_a_child_that_is_forked_after_a_trace_can_exit():
    code = """
import os, signal, sys
from bench_runner.profiling.layers import tracing
tracing.start_trace(with_cuda=False)
tracing.stop_trace()
if os.fork() == 0:
    signal.alarm(60)
    sys.exit(3)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "")


@pytest.mark.quick
def test_the_wait_for_other_ranks_is_no_layers_time_and_no_part_of_the_utilisation():
    steps = {2: [kernel("a", 1, flops=30), replace(python("a", 1), category="wait")]}
    report = describe(steps, forward_s=5, ranks=2)
    waiting, layer = report.layers
    assert (waiting.module, waiting.forward_s, waiting.bound) == (WAITING, 4, None)
    assert (layer.forward_s, layer.flops, report.utilisation) == (1, 30, pytest.approx(0.3))


@pytest.mark.quick
@pytest.mark.parametrize(("matmul", "notes"), [(40.0, 1), (95.0, 0)])
def test_products_that_cannot_reach_the_ceiling_are_explained(matmul, notes):
    rates = replace(RATES, matmul_flops_per_s={"float32": matmul})
    assert len(describe({2: [kernel("a", 1, flops=30)]}, 1, measure=lambda *_: {"cpu": rates}).notes) == notes


@pytest.mark.quick
@pytest.mark.parametrize(
    ("step_s", "cost_s", "expected"),
    [(1.0, 0.001, [1, 4, 7, 10, 15, 22, 33]), (0.01, 0.1, [1]), (1.0, 0.25, [25]), (1.0, 5.0, [])],
)
def test_inspections_are_spread_over_the_run_within_their_budget(step_s, cost_s, expected):
    schedule = Schedule()
    schedule.note_new_module()
    schedule.note_cost(cost_s)  # of the first step
    taken = []
    for steps in range(40):
        if schedule.takes_step(steps, steps * step_s):
            taken.append(steps)
            schedule.note_cost(cost_s)
    assert taken == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("launches", "flops", "bound"),
    [(50_000, 10, Bound.PYTHON), (50_000, 80, Bound.ARITHMETIC), (1, 10, Bound.ARITHMETIC)],
)
def test_short_kernels_far_below_the_ceilings_are_bound_by_their_calls(launches, flops, bound):
    (layer,) = describe({2: [kernel("a", 1, flops, moved=0.5, launches=launches)]}, forward_s=1).layers
    assert (layer.bound, layer.flops) == (bound, flops)
    assert layer.forward_s == pytest.approx(1)
