import io
import re
import shlex
import time
from pathlib import Path

import pytest
import torch

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.devices.cpu import Cpu
from bench_runner.report.progress import Progress
from bench_runner.run import sweep as sweeps
from bench_runner.store.rows import signature_rows
from tests.harness import QUICK, ROOT, column, delayed, experiment, on_fake_clock, steps
from tests.in_process import built

STEADY = [*QUICK, "timing.iterations=12", "suite.pipeline.optimizer=sgd"]
WAVEUNET = [
    "model=waveunet",
    "model.width=8",
    "model.depth=2",
    "model.lstm_layers=0",
    "chunk_size=2048",
    "data=stems",
    "batch_size=4",
]


def test_known_delays_give_each_stage_the_overhead_and_the_bottleneck(cli, store):
    """The wait for loader workers needs the real clock: see tests/bench/accuracy/test_loader.py."""
    work = on_fake_clock(*steps(forward_s=0.02, backward_s=0.03), *delayed(read_s=0.02, transform_s=0.01))
    out = cli("-m", *STEADY, *work, "batch_size=2", "suite=pipeline", "data.workers=0,2,3").out
    none, two, _ = sorted(
        (row for name in store.signatures() for row in signature_rows(store, name)), key=lambda row: row["workers"]
    )
    shared = {"read_s": 0.04, "transform_s": 0.02, "forward_s": 0.02, "backward_s": 0.03, "compute_s": 0.05}
    for row, own in (
        (none, {"data_wait_s": 0.06, "time_s": 0.11, "loader_s": 0.06, "loader_overhead": 0.2}),
        (two, {"time_s": 0.05, "loader_overhead": 0}),
    ):
        assert {name: row[name] for name in shared | own} == pytest.approx(shared | own, rel=1e-3)
        stages = ("data_wait", "transfer", "augment", "forward", "backward", "optimizer")
        assert sum(row[f"{stage}_s"] for stage in stages) == pytest.approx(row["time_s"])
    assert (none["bottleneck"], two["bottleneck"]) == ("data", "compute")
    assert [worker["worker"] for worker in two["by_worker"]] == [0, 1]
    assert "data.workers=2 is the fewest that keep the device fed" in out and "(projected)" in out


def test_the_queue_is_drained_after_a_pause():
    benchmark = built("loader", *steps(), *delayed(read_s=0.01), "data.prefetch_factor=8")
    benchmark.sample(1)
    time.sleep(0.3)
    benchmark.settle()
    assert sum(benchmark.sample(8)["step"]) > 0.025
    benchmark.feed.stop()


@pytest.mark.parametrize("suite", ["loader", "pipeline"])
def test_a_small_data_set_cycles_and_a_short_last_batch_counts_truly(sweep, suite):
    timing = ["timing.warmup=20", "timing.iterations=6"]
    (row,) = sweep(*steps(), *delayed(count=10), "batch_size=4", f"suite={suite}", *timing)
    assert (row["warmup_steps"], row["samples"], row["items"], row["epoch_steps"]) == (20, 6, 20, 3)
    assert row["throughput"] == pytest.approx(20 / (6 * row["time_s"]))


def test_too_few_items_for_one_batch(sweep):
    (row,) = sweep(*steps(), *delayed(count=3), "batch_size=4", "data.drop_last=true", "suite=pipeline")
    assert row["status"] == "error" and "3 items, which is no whole batch of 4" in row["error"]


@pytest.mark.parametrize("prefetcher", [False, True])
def test_a_loader_worker_that_dies_of_sigbus(sweep, prefetcher):
    data = [
        "data=custom",
        f"data.target={ROOT}/tests/known_data.py:Dies",
        "data.shuffle=false",
        f"data.prefetcher={prefetcher}",
    ]
    (row,) = sweep(*steps(), *data, "suite=pipeline", "timeout_s=60")
    assert row["status"] == "crashed" and "/dev/shm" in row["error"]


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_repeat_and_the_cap(sweep, persistent):
    common = [
        *steps(log="seen"),
        *delayed(count=10),
        "batch_size=4",
        "suite=pipeline",
        f"data.persistent_workers={persistent}",
    ]
    whole, capped = sweep(
        *common, "suite.pipeline.epochs=2", "suite.pipeline.repeat=2", "suite.pipeline.max_steps=null,4"
    )
    assert [(epoch["steps"], epoch["items"]) for epoch in whole["by_epoch"]] == [(6, 20)] * 2
    assert (whole["epoch_kind"], whole["epoch_s"]) == ("measured", whole["by_epoch"][1]["time_s"])
    assert column(capped["by_epoch"], "steps") == [4, 4] and capped["epoch_kind"] == "projected"
    assert capped["epoch_s"] == pytest.approx(capped["epoch_start_s"] + 6 * capped["time_s"])
    log = next(lines for path in Path().glob("seen-*") if len(lines := path.read_text().splitlines()) == 1 + 12)
    passes = [[item for line in log[at : at + 3] for item in line.split()[:-1]] for at in range(1, 13, 3)]
    assert all(sorted(one) == list("0123456789") for one in passes) and len(set(map(tuple, passes))) == 4


@pytest.mark.parametrize(("target", "items"), [("Stream", 10), ("batches", 6)])
def test_iterables(sweep, target, items):
    data = ["data=custom", f"data.target={ROOT}/tests/known_data.py:{target}"]
    (row,) = sweep(*steps(), *data, "batch_size=2", "suite=pipeline", "suite.pipeline.epochs=2")
    assert (row["status"], column(row["by_epoch"], "items"), row["epoch_kind"]) == ("ok", [items] * 2, "measured"), row[
        "error"
    ]


def test_collate_functions_alone_and_the_prefetchers_times(sweep):
    collates = f"data.collate=default,{ROOT}/tests/known_data.py:slow_collate"
    quick, slow = sweep(*on_fake_clock(*steps(), *delayed(read_s=0.05), collates), "suite=collate")
    assert (quick["time_s"], slow["collate_s"]) == pytest.approx((0, 0.02), abs=1e-5)
    work = on_fake_clock(*steps(forward_s=0.04), *delayed(read_s=0.02))
    (row,) = sweep(*work, "suite=pipeline", "data.workers=0", "data.prefetcher=true")
    assert (row["prefetch_load_s"], row["prefetch_copy_s"], row["data_wait_s"]) == pytest.approx((0.02, 0, 0), abs=1e-5)


def test_the_loop_waits_for_the_device_only_at_its_two_ends(monkeypatch, samples):
    pytest.importorskip("diffq")
    options = ["suite.pipeline.diffq=1e-4", "suite.pipeline.diffq_min_size=0.001", "suite.pipeline.clip_grad=1"]
    pipeline = built(
        "pipeline", *WAVEUNET, f"data.path={samples}/stems", "data.workers=0", "suite.pipeline.optimizer=sgd", *options
    )
    pipeline.sample(1)
    waits = []
    monkeypatch.setattr(Cpu, "synchronize", lambda self: waits.append("synchronize"))
    for name in ("item", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, lambda self, name=name: waits.append(name) or 1)
    with torch.enable_grad():
        pipeline.sample(5)
    assert waits == ["synchronize"] * 2


@pytest.mark.parametrize(
    ("path", "overrides"),
    [
        (
            "images",
            "model=resnet18 model.num_classes=4 chunk_size=32 batch_size=16 data=image_folder data.collate=uint8",
        ),
        (
            "segmentation",
            "model=segnet model.width=16 chunk_size=32 batch_size=16 data=segmentation_folder suite.pipeline.lr=0.01",
        ),
        ("stems", " ".join([*WAVEUNET, "suite.pipeline.lr=3e-3", "suite.pipeline.repeat=2"])),
    ],
    ids=["resnet18", "segnet", "waveunet"],
)
@pytest.mark.slow
def test_real_files_train_end_to_end_and_the_loss_falls(sweep, samples, path, overrides):
    training, validation = sweep(
        *overrides.split(), f"data.path={samples}/{path}", "suite=[pipeline,validate]", "suite.pipeline.epochs=3"
    )
    assert (training["status"], validation["status"]) == ("ok", "ok"), (training["error"], validation["error"])
    first, _, last = column(training["by_epoch"], "loss")
    assert last < 0.9 * first and (training["gradient_norm"] is not None) == (path == "stems")
    assert validation["items"] == (3 if path == "stems" else 16)


def test_the_diffq_penalty_shrinks_the_quantized_size(sweep, samples):
    pytest.importorskip("diffq")
    options = ["suite.pipeline.diffq=0,100", "suite.pipeline.diffq_min_size=0.001", "timing.iterations=30"]
    free, penalised = sweep(*WAVEUNET, f"data.path={samples}/stems", "suite=pipeline", *options)
    assert penalised["quantized_size_bytes"] < free["quantized_size_bytes"] < free["model_bytes"]


def test_another_precision_is_verified_and_paired(sweep):
    (row,) = sweep(
        *steps(), *delayed(), "suite=pipeline", "precision=bf16", "baseline.enabled=true", "verify.enabled=true"
    )
    assert (row["verification"], row["paired"]) == ("passed", True)


def test_regseg_has_the_loader_figures_only_with_data(samples):
    assert experiment("suite=regseg", "model=segnet").benchmarks == ["inference", "train"]
    data = ["data=segmentation_folder", f"data.path={samples}/segmentation"]
    assert experiment("suite=regseg", "model=segnet", *data).benchmarks == ["inference", "train", "loader", "pipeline"]


@pytest.mark.slow
def test_synthetic_data_and_the_printed_sample_commands_run(cli, sweep):
    assert column(sweep("chunk_size=32", "batch_size=2", "suite=[loader,pipeline]"), "status") == ["ok", "ok"]
    (line,) = cli("sample-data", "my data", "--format", "custom").out.splitlines()
    assert "Bottleneck of" in cli(*shlex.split(line)[1:], *QUICK, "chunk_size=32").out


def test_the_progress_bar_has_the_loss_and_the_speed(store, warm_server, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("TERM", "xterm")

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    plan = plan_sweep([*QUICK, *steps(forward_s=0.1), *delayed(count=30), "suite=pipeline", "suite.pipeline.epochs=1"])
    with Progress(screen := Terminal(), store) as progress:
        sweeps.start(store, plan, "test", progress)
    assert re.search(r"epoch 1/1, step \d+/30, loss [\d.]+, [\d.]+ items/s", screen.getvalue())


def test_the_row_has_the_shape_that_the_data_really_has(sweep):
    for row in sweep(*steps(), *delayed(count=3, width=6), "batch_size=8", "suite=[loader,pipeline]"):
        assert row["input_shape"] == [3, 6] and "not the [8, 4]" in row["warnings"]
    assert row["compute_throughput"] == pytest.approx(3 / row["compute_s"])
