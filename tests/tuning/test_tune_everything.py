"""`tune` with limits on quality and time."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy
import pandas
import pytest

import bench_runner
from bench_runner.cli.main import main
from bench_runner.config.compose.composer import Composer
from bench_runner.core import extras
from bench_runner.store.rows import planned_row, sweep_rows
from bench_runner.tuning.advice import advise
from bench_runner.tuning.budget import Budget
from bench_runner.tuning.candidates import Skip
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import plan_search
from bench_runner.tuning.scores import Scorer
from bench_runner.tuning.settings import DefaultSettings
from bench_runner.tuning.stored import answer_of
from tests.harness import COMPARED, known, needs, write

MODELS = Path(__file__).with_name("tuned_models.py")
TUNE = ["tune", *COMPARED, "precision=fp32", "optimize=default"]
LEVELS = ["model=custom", f"model.target={MODELS}:Shortcut", "model.input=[batch,4]"]
LEVELS += ["+model.kwargs.level=0,1,2,3", "variants=[model.kwargs.level]"]


def answer(cli, *words, code=0):
    return json.loads(cli(*words, "--format=json", code=code).out)


def level_of(row):
    return row["config"]["model"]["kwargs"]["level"]


def test_the_fastest_within_the_limit_wins_at_its_best_batch_and_the_front_shows_the_rest(cli):
    out, err = cli(*TUNE, *LEVELS, "--max-error", "1e-2", "--budget", "10min")
    assert "Best throughput: batch_size=4 model.kwargs.level=2 " in out and "3.00x" in out
    assert "Best so far: fp32 default model.kwargs.level=2 at batch_size=4, 3.00x." in err and " of 10:00: " in err
    front = out.partition("Speed against quality and memory")[2]
    assert re.findall(r"(\d\.\d\d)x +(\S+e-0\d)", front)[:2] == [("4.00", "1.0e-01"), ("3.00", "3.0e-03")]
    assert re.search("loses .*level=3", front) and re.search("answer .*level=2", front)
    table = pandas.read_parquet("outputs/results.parquet")
    assert table.batch_size.max() == 16 and table.verification.iloc[-1] == "passed"
    assert set(table.verification.iloc[:-1].dropna()) == {"screened", "failed"}
    assert cli("show").out.count("Recommendation for") == 1 and "model.kwargs.level=2" in cli("show").out

    cli("report", "--out", "page.html")
    page = Path("page.html").read_text()
    assert "Speed against quality and memory" in page and "<td>4.00x</td>" in page


def test_a_leader_that_is_wrong_on_input_that_the_search_did_not_use_is_refuted(cli):
    """The two halves of this stream are its even and its odd items."""
    lines = ["import torch", "def items():", "    return Items()", "class Items(torch.utils.data.IterableDataset):"]
    lines += [
        "    def __iter__(self):",
        "        return ((torch.full((4,), 0.9 if n % 2 else 0.1),) for n in range(16))",
    ]
    write("items.py", "\n".join(lines))
    data = ["data=custom", "data.target=items.py:items", "+model.kwargs.wrong_above=0.8"]
    result = answer(cli, *TUNE, *LEVELS, *data, "--max-error", "1e-2", "--max-size", "1")
    assert result["best"]["variant"] == {"model.kwargs.level": 1}
    assert "not confirmed (mismatch" in result["settings"][2]["dropped"]
    assert not any("level=2" in point["setting"] for point in result["front"])


def test_with_no_time_the_answer_is_the_users_own_setting(cli):
    result = answer(cli, *TUNE, *LEVELS, "--max-error", "1e-2", "--budget", "1ms")
    assert (result["best"]["variant"], result["best"]["batch_size"]) == (None, 1)
    assert set(result["skipped"].values()) == {Skip.NO_TIME}
    assert len(pandas.read_parquet("outputs/results.parquet")) == 1


def test_a_probe_that_hangs_is_cut_off_at_the_budget(cli):
    model = [*known("Misbehaves", how="hang"), "+model.kwargs.from_call=1000000000,1"]
    result = answer(cli, *TUNE, *model, "variants=[model.kwargs.from_call]", "--budget", "10s", "--max-size", "1")
    assert result["settings"][1]["dropped"] == "its probe did not end within the budget"
    assert result["best"]["variant"] is None


@pytest.mark.parametrize("again", ["the same command", "resume"])
def test_an_interrupted_search_goes_on_where_it_was(cli, store, again):
    write("interrupt", str(os.getpid()))
    command = [*TUNE, *LEVELS, "--max-error", "1e-2", "--max-size", "1"]
    assert "bench-runner resume" in cli(*command, code=1).err
    sweep = store.latest_sweep()
    finished = [row for row in sweep_rows(store, sweep) if row["status"] == "ok"]
    assert list(map(level_of, finished)) == [0, 1]

    cli(*(["resume"] if again == "resume" else command))
    rows = [row for row in sweep_rows(store, store.latest_sweep()) if row["status"] != "cancelled"]
    assert rows[:2] == finished
    checks = [(level_of(row), row["verification"]) for row in rows[2:]]
    assert checks == [(2, "screened"), (3, "failed"), (2, "passed")]
    assert answer_of(sweep)["best"]["run_id"] == rows[-1]["run_id"]
    table = pandas.read_parquet(store.results_path)
    assert table.sweep_id.nunique() == 1 and (table.status != "cancelled").sum() == 5


def test_a_search_that_goes_on_measures_again_if_its_builder_read_an_edited_file(cli, store):
    code = f"import json, runpy, torch\nShortcut = runpy.run_path({str(MODELS)!r})['Shortcut']\ndef build(level):\n"
    code += "    (net := Shortcut(level)).table = torch.nn.Parameter(torch.ones(json.load(open('../size.json'))))"
    code += "\n    return net"
    write("project/net.py", code)
    write("size.json", "1")
    os.chdir("project")
    write("interrupt", str(os.getpid()))
    command = [*TUNE, *LEVELS, "model.target=net.py:build", "--max-error", "1e-2", "--max-size", "1"]
    cli(*command, code=1)
    write("../size.json", str(2**20))
    assert answer(cli, *command)["best"]["peak_memory_bytes"] > 2**22
    table = pandas.read_parquet("outputs/results.parquet").query("status == 'ok'")
    assert table[table.variant.isna()].parameters.nunique() == 2


@needs("PIL")
def test_labelled_data_gives_the_change_in_accuracy(cli):
    from PIL import Image

    for label, colour in enumerate(("red", "lime", "blue")):
        Path(f"pictures/{label}").mkdir(parents=True)
        for number in range(90 if colour == "blue" else 55):
            Image.new("RGB", (8, 8), (100, 100, 130) if colour == "blue" and number < 20 else colour).save(
                f"pictures/{label}/{number}.png"
            )
    model = ["model=custom", f"model.target={MODELS}:Colours", "model.input=[batch,3,chunk,chunk]", "chunk_size=8"]
    model += ["model.task=classification", "+model.kwargs.is_quick=false,true", "variants=[model.kwargs.is_quick]"]
    data = ["data=image_folder", "data.path=pictures"]
    probes = bench_runner.tune(*TUNE[1:], *model, *data, min_agreement="50%", max_error=0.6, max_size=1, progress=False)
    quick, baseline = probes.attrs["front"]
    assert baseline["score"] == {"name": "top1_accuracy", "value": 1.0, "change": 0.0}
    assert quick["score"]["change"] == pytest.approx(-20 / 200)
    assert quick["run_id"] == probes.attrs["best"]["run_id"]


@pytest.mark.quick
@pytest.mark.parametrize(("limit", "is_taken"), [([], False), (["verify.min_agreement=0.97"], True)])
def test_a_drop_on_labelled_data_is_a_limit(limit, is_taken):
    write("pictures/cat/0.png", "")  # Planning reads no picture.
    data = ["model=resnet18", "device=cpu", "suite=inference", "data=image_folder", "data.path=pictures", *limit]
    plan = plan_search(Composer(), [*data, "precision=fp32", "optimize=default"], TuneOptions())
    scores = iter([0.80, 0.78])
    runner = SimpleNamespace(timeout_within=lambda _: 9, run=lambda *_: {"top1_accuracy": next(scores)})
    baseline, fast = (planned_row(plan.experiments[0], "inference", "sweep", 0) | {"run_id": name} for name in "ab")
    assert (Scorer(plan, runner, Budget(None)).drop_of(fast, baseline) is None) is is_taken


@pytest.fixture
def separator():
    soundfile = pytest.importorskip("soundfile")
    soundfile.write("song.wav", numpy.random.default_rng(0).uniform(-0.5, 0.5, (8000 * 240, 2)), 8000)
    soundfile.write("clip.wav", numpy.random.default_rng(0).uniform(-0.5, 0.5, (8000 * 3, 2)), 8000)
    model = ["model=custom", f"model.target={MODELS}:BlindAtTheEdges", "model.input=[batch,2,chunk]"]
    return [*model, "model.task=separation", "model.sample_rate=8000", "chunk_size=2s", "suite=track", "--max-size=1"]


def test_the_overlap_falls_only_as_far_as_the_snr_allows_and_its_gain_is_that_of_the_whole_song(cli, separator):
    result = answer(cli, *TUNE, *separator, "suite.track.file=song.wav", "--min-snr", "30dB")
    assert result["best"]["variant"] == {"suite.track.overlap": 0.1} and result["best"]["snr_db"] > 30
    assert result["best"]["speedup"] == pytest.approx(0.9 / 0.75, rel=0.04)
    dropped = {entry["setting"].split()[-1]: entry["dropped"] for entry in result["settings"]}
    assert "SNR" in dropped["suite.track.overlap=0.0"] and dropped["chunk_size=8000"]
    assert pandas.read_parquet("outputs/results.parquet").track_s.max() < 120


@pytest.mark.parametrize(("more", "hint"), [(["suite.track.file=clip.wav"], "shorter than"), ([], "no real song")])
def test_no_overlap_is_advised_where_its_loss_cannot_be_seen(cli, separator, more, hint):
    result = answer(cli, *TUNE, *separator, *more, "--min-snr", "1dB")
    assert result["best"]["variant"] is None and len(result["settings"]) == 1 and hint in " ".join(result["hints"])


def test_a_fixed_precision_that_loses_is_the_users_own_at_its_best_size_and_nothing_else_may_lose(
    cli, store, monkeypatch
):
    monkeypatch.setattr(
        DefaultSettings, "_usual_labels", lambda _: [("amp_bf16", "channels_last")]
    )  # Nothing compiles.
    model = ["model=custom", f"model.target={MODELS}:Rounds", "model.input=[batch,3,8,8]"]
    result = answer(cli, "tune", *COMPARED, *model, "precision=amp_bf16", "--max-size", "2")
    best = result["best"]
    assert (best["precision"], best["optimize"], best["batch_size"]) == ("amp_bf16", "default", 2)
    assert best["verification"] == "passed" and best["relative_error"] > 1e-3
    (faster,) = (point for point in result["front"] if point["optimize"] == "channels_last")
    assert faster["speedup"] == pytest.approx(2, rel=1e-3) and faster["takes"].startswith("--max-error")
    (recommendation,) = advise(sweep_rows(store, store.latest_sweep()))
    assert [choice.row["run_id"] for choice in recommendation.choices] == [best["run_id"]]


@pytest.mark.slow
@needs("onnxruntime", "onnxscript")
def test_int8_and_fp32_are_each_screened_on_the_samples_of_their_reference(cli):
    lines = [
        "import torch",
        "def net():",
        "    torch.manual_seed(0)",
        "    return torch.nn.Linear(64, 64)",
        "def items():",
    ]
    lines += [
        "    return torch.utils.data.TensorDataset(torch.randn(80, 64, generator=torch.Generator().manual_seed(0)))"
    ]
    write("net.py", "\n".join(lines))
    model = [
        "model=custom",
        "model.target=net.py:net",
        "model.input=[batch,64]",
        "data=custom",
        "data.target=net.py:items",
    ]
    cli(*TUNE, *model, "optimize=onnxruntime", "precision=tf32,fp32,int8", "--max-size=1")
    cli(*TUNE, *model, "optimize=default,jit", "--max-size=1")
    table = pandas.read_parquet("outputs/results.parquet")
    screened = table[table.verification == "screened"]
    assert dict(zip(screened.precision, screened.verified_items, strict=True)) == {"int8": 40, "fp32": 16}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--budget=10", "with its unit"),
        ("--min-snr=40", "such as 40dB"),
        ("--min-agreement=101%", "at most 100%"),
        ("--max-error=nan", "give a number"),
        ("--min-agreement=99%", "needs labels"),
    ],
)
def test_a_wrong_limit_is_refused(capfd, option, message):
    try:
        code = main([*TUNE, "model=waveunet", option])
    except SystemExit as exit:  # which is how argparse refuses
        code = exit.code
    assert code == 2 and message in capfd.readouterr().err


@pytest.mark.slow
@needs("onnxruntime", "onnxscript")
def test_fixed_int8_is_left_to_a_runtime_where_eager_pytorch_cannot_quantize(cli, monkeypatch):
    is_installed = extras.is_installed
    monkeypatch.setattr(extras, "is_installed", lambda name: name != "openvino" and is_installed(name))
    model = ["model=custom", f"model.target={MODELS}:convolution", "model.input=[batch,3,8,8]"]
    data = ["data=custom", f"data.target={MODELS}:pictures"]
    result = answer(cli, "tune", *COMPARED, *model, *data, "precision=int8", "--max-size=1")
    assert (result["best"]["precision"], result["best"]["optimize"]) == ("int8", "onnxruntime")
    assert result["best"]["verification"] in ("passed", "partial")
