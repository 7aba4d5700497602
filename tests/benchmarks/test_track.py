import random

import numpy
import pytest
import torch

from bench_runner.models.sources.build import build_model
from bench_runner.models.state import seed_everything
from tests.harness import column, experiment, known, write
from tests.in_process import separate

WAVEUNET = ["model=waveunet", "model.width=2", "model.depth=2", "model.sample_rate=8000", "suite=track"]
SMALL = "channels:8,samplerate:16000,segment:1"


@pytest.mark.parametrize(
    "options",
    [{}, {"shifts": 0, "overlap": 0}, {"shifts": 2, "overlap": 0.7}, {"split": False}],
    ids=str,
)
@pytest.mark.parametrize(
    "model",
    [
        f"model=demucs +model.kwargs={{{SMALL},depth:3}}",
        f"model=hdemucs +model.kwargs={{{SMALL}}} batch_size=2",
        f"model=htdemucs +model.kwargs={{{SMALL},t_layers:0}} batch_size=3",
    ],
    ids=["demucs", "hdemucs", "htdemucs"],
)
@pytest.mark.slow
def test_the_stems_equal_apply_models(model, options):
    apply = pytest.importorskip("demucs.apply")
    overrides = [f"suite.track.{key}={value}" for key, value in options.items()]
    config, mix, ours = separate(*model.split(), "suite.track.length=2.3s", *overrides)
    seed_everything(config.seed)
    module = build_model(config.model).module
    module.use_train_segment = options.get("split", True)  # as the class has it, unless the track is too long
    random.seed(config.seed)
    torch.testing.assert_close(ours, apply.apply_model(module, mix[None], **options)[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "options", ["", "shifts=0", "shifts=3 overlap=0.9", "split=false", "length=7", "full_chunks=true"]
)
@pytest.mark.parametrize("body", ["x[:, None].expand(-1, 3, -1, -1)", "x", "x[..., 5:-5]"])
@pytest.mark.quick
def test_any_model_that_passes_its_input_on_gives_the_track_back(body, options):
    file = write(
        f"passes_{len(body)}.py",
        f"import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return {body}\n",
    )
    model = ["model=custom", f"model.target={file}:Net", "model.task=separation", "model.sample_rate=100"]
    overrides = [f"suite.track.{option}" for option in ("length=333", *options.split())]
    _, mix, stems = separate(*model, "chunk_size=40", "batch_size=2", *overrides)
    torch.testing.assert_close(stems, mix.expand_as(stems))


def test_memory_does_not_grow_with_the_track(sweep):
    short, long = sweep(*WAVEUNET, "chunk_size=1s", "batch_size=2", "suite.track.length=4s,40s", "suite.track.shifts=0")
    assert long["peak_memory_bytes"] == short["peak_memory_bytes"]
    assert long["track_memory_bytes"] == 40 * 8000 * 2 * 5 * 4
    assert long["realtime_factor"] == pytest.approx(40 / long["time_s"])


def test_the_time_limit(sweep):
    model = [*known("Sleeps", "[batch,2,chunk]"), "model.task=separation", "chunk_size=20s", "suite=track"]
    missed, met = sweep(*model, "suite.track.time_limit_s=0.01,1000")
    assert (missed["time_limit_met"], met["time_limit_met"]) == (False, True)
    assert met["time_margin_s"] == 1000 - met["time_s"] and missed["time_margin_s"] < 0
    assert missed["signature"] == met["signature"] and met["track_s"] == 40


def test_audio_files(sweep):
    soundfile = pytest.importorskip("soundfile")
    tone = numpy.sin(numpy.arange(12000) / 9) / 2
    soundfile.write("mono song.flac", tone, 8000)
    soundfile.write("fast.wav", tone, 48000)
    write("text.wav", "not audio")
    assert separate(*WAVEUNET, "suite.track.file=mono song.flac")[1].numpy() == pytest.approx(
        numpy.stack([tone] * 2), abs=1e-4
    )
    good, fast, text = sweep(*WAVEUNET, "suite.track.file=mono song.flac,fast.wav,text.wav")
    assert (good["track_s"], good["output_shape"]) == (1.5, [4, 2, 12000])
    assert "fast.wav has 48000 samples a second" in fast["error"] and "text.wav cannot be read" in text["error"]


def test_other_precisions_and_modes(sweep):
    rows = sweep(
        *WAVEUNET, "chunk_size=1s", "batch_size=2", "suite.track.length=2.5s", "precision=bf16", "optimize=default,jit"
    )
    assert column(rows, "status") == ["ok", "ok"], column(rows, "error")


@pytest.mark.slow
def test_the_demucs_preset(sweep):
    rows = sweep(*WAVEUNET, "suite=demucs", "threads=2")
    assert column(rows, "input_shape") == [[1, 2, 32000], [2, 2, 80000], [1, 2, 32000]]
    assert column(rows, "threads") == [2, 2, 1] and rows[1]["optimizer_s"] is None and rows[2]["track_s"] == 40


def test_the_regseg_preset(sweep):
    config = experiment("model=segnet", "suite=regseg").plain
    sizes = [(options["batch_size"], options["chunk_size"]) for options in filter(None, config["suite"].values())]
    assert (sizes, config["batch_size"], config["cudnn_benchmark"]) == ([(1, 1024), (None, 768)], 8, True)
    inference, train = sweep("model=segnet", "suite=regseg", "chunk_size=32", "batch_size=2", "model.num_classes=5")
    assert (inference["input_shape"], inference["output_shape"]) == ([1, 3, 32, 64], [1, 5, 8, 16])
    assert (train["input_shape"], train["optimizer_s"]) == ([2, 3, 32, 32], None)
    assert 0 < train["step_memory_bytes"] < train["peak_memory_bytes"]
