import json
from pathlib import Path

import pytest

from bench_runner.data.batches import Schedule
from bench_runner.protocol import Requests
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline
from tests.harness import QUICK, ROOT, config_of, convnet, delayed, is_running, known, on_fake_clock, steps

TWO = ["world_size=2", "batch_size=4", "suite=train"]


def on_rank_1(how):
    return [
        "model=custom",
        f"model.target={ROOT}/tests/known_data.py:OnOneRank",
        "model.input=[batch,4]",
        f"+model.kwargs.how={how}",
    ]


def test_ranks_share_each_epoch_out_and_keep_the_same_weights(sweep):
    (row,) = sweep(*steps(log="seen"), *delayed(count=8), *TWO, "suite=pipeline", "suite.pipeline.epochs=2")
    assert (row["world_size"], row["input_shape"], row["items"]) == (2, [2, 4], 4 * row["samples"])
    logs = [[line.split() for line in path.read_text().splitlines()] for path in sorted(Path().glob("seen-*"))]
    first, second = (log[1:] for log in logs if len(log) == 1 + 4)
    assert [line[-1] for line in first] == [line[-1] for line in second] and first[0][-1] != first[-1][-1]
    epochs = [[item for line in (*first[at : at + 2], *second[at : at + 2]) for item in line[:-1]] for at in (0, 2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list("01234567") and epochs[0] != epochs[1]


@pytest.mark.quick
def test_the_schedule_is_that_of_torchs_distributed_sampler():
    from torch.utils.data import DistributedSampler

    for rank in range(3):
        sampler = DistributedSampler(range(10), 3, rank, seed=5)
        sampler.set_epoch(2)
        schedule = Schedule(10, 3, 5, False, rank, 3, pads=True)
        schedule.passes = [2]
        assert [index for _, batch in schedule for index in batch] == list(sampler)


def test_the_slowest_rank_each_ranks_memory_and_the_scaling(sweep):
    (slow,) = sweep(*on_fake_clock(*on_rank_1("slow")), "+model.kwargs.forward_s=0.0125", *TWO)
    known_figures = {"time_s": 0.0625, "one_rank_time_s": 0.0125, "scaling_efficiency": 0.2, "throughput": 64}
    assert {name: slow[name] for name in known_figures} == pytest.approx(known_figures, rel=1e-3)
    (large,) = sweep(*on_rank_1("large"), *TWO)
    small, big = large["rank_memory_bytes"]
    assert small < 2**20 and large["peak_memory_bytes"] == big == pytest.approx(2**24, rel=0.01)


def test_communication_is_measured_and_is_not_all_that_scaling_loses(sweep):
    """The slower rank computes for 62.5 ms where one alone takes 12.5, and the exchange takes 37.5 more."""
    model = [*on_rank_1("slow"), f"model.target={ROOT}/tests/measure/slow_network.py:on_a_slow_network"]
    times = ["+model.kwargs.forward_s=0.0125", "+model.kwargs.exchange_s=0.0375"]
    (row,) = sweep(*model, *times, *TWO, "suite=pipeline", "data.workers=0", "data.items=144000")
    cores = min(2, row["cpu_count"])
    known_figures = {"communication_share": 0.375, "scaling_efficiency": 0.125, "epoch_core_hours": cores}
    assert {name: row[name] for name in known_figures} == pytest.approx(known_figures, rel=1e-3)
    assert (row["epoch_gpu_hours"], row["ranks_share_cores"]) == (None, cores == 1)


@pytest.mark.parametrize(
    ("how", "status", "cause"), [("dies", "crashed", "SIGKILL"), ("raises", "error", "ValueError: xxx")]
)
def test_one_rank_fails_and_the_other_is_stopped(sweep, how, status, cause):
    (row,) = sweep(*on_rank_1(how), *TWO, "timeout_s=60")
    assert row["status"] == status and row["error"].startswith("Rank 1: ") and cause in row["error"]
    assert not any(is_running(int(Path(f"pid-{rank}").read_text())) for rank in (0, 1))


def test_a_report_of_a_megabyte_from_each_rank(pool):
    """A pipe holds far less, so a supervisor that waited for one rank while another wrote would hang."""
    context = RunContext(pool, "cpu", Path("log"), Deadline(60))
    with WorkerFactory(
        config_of(*QUICK, *known("Scales"), "world_size=2", "batch_size=2"), "train", context
    ) as factory:
        inference = factory.build | {"benchmark": "inference"}
        with factory.worker("test") as ranks:
            ranks.call(Requests.prepare, inference)
            replies = ranks.call_each(Requests.sample, count=60_000)
    assert [len(json.dumps(reply)) > 10**6 for reply in replies] == [True, True]


def test_several_ranks_are_verified_and_compared(sweep):
    (row,) = sweep(*convnet(), *TWO, "precision=amp_bf16", "baseline.enabled=true", "verify.enabled=true")
    assert (row["verification"], row["verified_batch_size"], row["paired"]) == ("passed", 2, False), row["warnings"]


@pytest.mark.parametrize(
    ("override", "message"), [("batch_size=3", "Try batch_size=4"), ("suite=inference", "runs none of them")]
)
def test_ranks_that_cannot_apply(cli, override, message):
    assert message in cli(*TWO, override, code=2).err
