import json
import subprocess
import sys
import threading
from pathlib import Path

import pandas
import pytest
import torch

import bench_runner
from tests.harness import COMPARED, QUICK, clocked, known, write

pytestmark = pytest.mark.usefixtures("warm_server")

NO_GUARD = f"""
import torch, bench_runner
from parts import scaled

class Net(torch.nn.Linear):
    def forward(self, x):
        return scaled(super().forward(x))

print("started")
table = bench_runner.benchmark(Net(4, 3), torch.ones(2, 4), *{QUICK!r}, batch_size=[1, 5])
print(table.to_json(orient="records"))
"""


def test_a_sweep_gives_the_rows_of_the_parquet_file():
    table = bench_runner.sweep(
        *QUICK, *known("Sleeps"), batch_size=range(1, 3), model={"kwargs": {"seconds": 1e-5}}, name="a, 'b'"
    )
    assert list(zip(table.batch_size, table.benchmark, strict=True)) == [
        (1, "inference"),
        (1, "train"),
        (2, "inference"),
        (2, "train"),
    ]
    assert json.loads(table.config[0])["model"]["kwargs"] == {"seconds": 1e-5}
    for same in (pandas.read_parquet("outputs/results.parquet"), bench_runner.load(), bench_runner.load("a, 'b'")):
        pandas.testing.assert_frame_equal(table, same)

    again = bench_runner.reproduce(table.signature[0][:6], progress=False)
    assert list(again.signature) == list(table.signature[:2]) and len(bench_runner.load(table.signature[0])) == 4
    stored = bench_runner.compare(table.run_id[0], again.run_id[0])
    assert list(stored.ratio) == list(again.time_s / table.time_s[:2])


def test_a_live_comparison():
    quick, slow = bench_runner.sweep(*QUICK, *clocked("Sleeps", seconds="0.001,0.01"), suite="inference").signature
    table = bench_runner.compare(quick, slow, live=True, fail_above=0.05, timing={"processes": 4, "iterations": 6})
    assert (table.verdict[0], table.paired[0]) == ("slower", True) and "longer" in table.regressions[0][0]


def test_failures_are_rows_and_wrong_settings_raise():
    assert list(bench_runner.sweep(*QUICK, *known("Misbehaves", how="oom"), suite="inference").status) == ["oom"]
    assert len(bench_runner.sweep(precision=["fp32", "bf16"], chunk_size="64x128", dry_run=True)) == 4
    for settings, message in [({"precison": "bf16"}, "Did you mean precision"), ({"seed": object()}, "Give numbers")]:
        with pytest.raises(bench_runner.UsageError, match=message):
            bench_runner.sweep(**settings)


@pytest.mark.parametrize("as_cell", [False, True], ids=["script", "notebook"])
@pytest.mark.slow
def test_a_module_in_hand_with_no_main_guard_runs_and_reproduces_without_its_source(cli, as_cell):
    write("work/parts.py", "def scaled(x): return x * 2")
    script = write("work/script.py", NO_GUARD)
    command = ["-c", f"import sys; sys.path.append('work'); exec({NO_GUARD!r})"] if as_cell else [script]
    started, printed = subprocess.check_output([sys.executable, *command], text=True).splitlines()
    rows = json.loads(printed)
    assert (
        started == "started"
        and [(row["model"], row["status"], row["parameters"]) for row in rows] == [("Net", "ok", 15)] * 4
    )
    assert [row["input_shape"] for row in rows[::2]] == ["[1,4]", "[5,4]"]
    Path("work/parts.py").unlink()
    cli("reproduce", rows[0]["signature"])
    assert "model.pickle" in cli("reproduce", "--from", "outputs/results.parquet", code=2).err


def test_the_modules_own_weights_are_measured_and_left_alone():
    module = torch.nn.Linear(4, 4)
    before = module.weight.clone()
    first, second = (bench_runner.benchmark(module, ("batch", 4), *QUICK, output_dir="my 'store'") for _ in range(2))
    assert first.signature[0] == second.signature[0] and module.weight.equal(before) and module.training
    assert list(Path("my 'store'/modules").iterdir()) and not Path("outputs").exists()
    module.weight.data.fill_(float("nan"))
    assert set(bench_runner.benchmark(module, ("batch", 4), *QUICK).status) == {"mismatch"}


def test_examples_of_several_inputs_and_what_cannot_be_sent():
    bag = torch.nn.EmbeddingBag(7, 2, mode="sum")
    example = {"input": torch.full((3, 5), 6), "per_sample_weights": torch.ones(3, 5)}
    table = bench_runner.benchmark(bag, example, *QUICK, suite="inference")
    assert (table.status[0], table.batch_size[0], table.output_shape[0]) == ("ok", 3, "[3,2]")
    bag.lock = threading.Lock()
    with pytest.raises(bench_runner.UsageError, match="cannot be pickled"):
        bench_runner.benchmark(bag, example)


def test_importing_the_package_and_planning_need_no_torch():
    code = "import sys, bench_runner; assert 'pandas' not in sys.modules\n"
    code += "bench_runner.sweep(dry_run=True); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tune_marks_the_run_that_confirmed_its_answer(warm_server, cli):
    model = [*COMPARED, *clocked("SlowInFp32", seconds=0.01, mib=1, fits_up_to_mib=3), "timing.processes=4"]
    probes = bench_runner.tune(*model, precision=["fp32", "fp16"], max_memory="1GiB", max_latency=0.5, progress=False)
    (best,) = probes[probes.is_best].itertuples()
    assert (best.precision, best.batch_size, best.verdict, best.position) == ("fp16", 6, "faster", len(probes) - 1)
    assert [(one["setting"], one["largest"]) for one in probes.attrs["settings"]] == [
        ("fp32 default", 3),
        ("fp16 default", 6),
    ]
    assert probes.attrs["best"]["signature"] == best.signature
    assert "--max-memory=1073741824B --max-latency=0.500000000s" in cli("status").out
    one_setting = ["precision=fp32", "optimize=default"]
    nothing = json.loads(cli("tune", *model, *one_setting, "--max-latency=1ms", "--format=json", code=1).out)
    assert nothing["best"] is None and "No setting fits" in nothing["note"]


@pytest.mark.parametrize(
    "wrong", [{"max_memory": "8"}, {"max_memory": 0}, {"max_latency": True}, {"step": 1.5}, {"over": "seed"}], ids=str
)
def test_tune_names_a_wrong_argument(wrong):
    with pytest.raises(bench_runner.UsageError, match=next(iter(wrong))):
        bench_runner.tune(**wrong)
