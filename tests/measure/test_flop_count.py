"""The FLOPs that every row has, with no profile."""

import pytest
import torch

from bench_runner.measure.flops import count_flops
from bench_runner.measure.measurement import measure
from tests.fake_workers import in_process_pool, sweep_in_process
from tests.harness import QUICK, config_of, known, write

NET = "import torch\ndef net(): return torch.nn.Linear(16, 8, bias=False)"
LINEAR = ["model=custom", "model.target=net.py:net", "model.input=[batch,16]", "batch_size=4"]
FORWARD = 2 * 4 * 16 * 8


@pytest.mark.quick
def test_an_eager_row_is_counted_by_its_first_worker_after_all_its_figures():
    write("net.py", NET)
    pool = in_process_pool()
    config = config_of(*QUICK, *LINEAR, "suite=inference", "timing.processes=2", "timing.warmup=3")
    values = measure(config, "inference", pool.context()).values
    assert (values["flops"], values["flops_partial"], values["parameters"]) == (FORWARD, False, 128)
    assert values["flops_per_s"] == pytest.approx(FORWARD / values["time_s"])
    assert [request.op for request in pool.requests if request.worker == 0][-1] == "flops"
    assert pool.started == 2 and len(pool.asked("flops")) == 1


@pytest.mark.quick
def test_a_traced_row_and_a_training_step_are_counted_and_a_probe_is_not():
    write("net.py", NET)
    (traced,) = sweep_in_process(*LINEAR, "suite=inference", "optimize=jit", base=QUICK)
    (train,) = sweep_in_process(*LINEAR, "suite=train", base=QUICK)
    (probe,) = sweep_in_process(*LINEAR, "suite=inference", "save_allocations=true", base=QUICK)
    assert [traced["flops"], train["flops"], probe["flops"]] == [FORWARD, 2 * FORWARD, None]


def test_a_count_that_fails_costs_no_figures(sweep):
    (row,) = sweep(*known("Misbehaves", how="own_error", from_call=4), "suite=inference")
    assert (row["status"], row["flops"]) == ("ok", None) and row["time_s"] and row["peak_memory_bytes"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("step", "multiply_adds"),
    [
        (lambda: torch.ones(3, 5) @ torch.ones(5), 15),
        (lambda: torch.ones(5) @ torch.ones(5), 5),
        (lambda: torch.addmv(torch.ones(3), torch.ones(3, 5), torch.ones(5), alpha=2), 15),
        (lambda: torch.ones(3, 2).addmm_(torch.ones(3, 5), torch.ones(5, 2)), 30),
        (lambda: torch.addbmm(torch.ones(3, 2), torch.ones(7, 3, 5), torch.ones(7, 5, 2)), 210),
        (lambda: torch.cdist(torch.ones(3, 5), torch.ones(2, 5)), 30),
        (lambda: torch.cdist(torch.ones(30, 5), torch.ones(40, 5)), 6000),
    ],
)
def test_other_products_are_counted(step, multiply_adds):
    counted = count_flops(step)
    assert (counted["flops"], counted["flops_partial"]) == (2 * multiply_adds, False)
