import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

from bench_runner.portable.separator import Chunking, Passes, separate, stream
from bench_runner.portable.tracks import Separator
from tests.harness import QUICK, VERIFIED, hungry
from tests.memory.hungry_models import Shifts

soundfile = pytest.importorskip("soundfile")
TRACK = [*hungry("Shifts", "[batch,2,chunk]"), "model.task=separation", "model.sample_rate=8000", "suite=track"]
TRACK += ["chunk_size=1s"]


@pytest.mark.quick
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    length=some.integers(1, 300),
    block=some.integers(1, 100),
    chunks=some.lists(some.integers(2, 40), min_size=1, max_size=2),
    context=some.integers(0, 30),
    overlap=some.sampled_from([0, 0.25, 0.9]),
    batch_size=some.integers(1, 4),
    leads=some.lists(some.integers(0, 60), min_size=1, max_size=3),
)
def test_a_stream_gives_the_whole_tracks_stems(length, block, chunks, context, overlap, batch_size, leads):
    def run(x):
        return torch.stack([x.cumsum(-1), x.flip(-1)], 1)

    models = [
        Passes(run, Chunking(chunk, lambda samples: samples + context, overlap, batch_size), leads) for chunk in chunks
    ]
    mix = torch.randn(2, length, generator=torch.Generator().manual_seed(0))
    assert torch.equal(torch.cat([*stream(models, lambda: mix.split(block, -1), length)], -1), separate(models, mix))


def separator(channels):
    return Separator([Passes(Shifts(channels).requires_grad_(False), Chunking(4000, 4000, 0.25, 2))], 8000, channels)


@pytest.mark.parametrize(("model_channels", "channels", "rate"), [(2, 2, 8000), (2, 1, 11025), (1, 2, 48000)])
@pytest.mark.quick
def test_an_export_streams_any_rate_and_channels_as_it_separates_them(model_channels, channels, rate):
    model = separator(model_channels)
    audio = torch.randn(channels, 300_001)
    streamed = torch.cat([*model.stream(lambda: audio.split(7777, -1), channels, audio.shape[-1], rate)], -1)
    assert torch.allclose(streamed, model.separate(audio, rate), atol=1e-5)


@pytest.mark.quick
def test_a_stream_resamples_as_scipy_does_the_whole():
    from scipy import signal

    from bench_runner.portable.streams import resample

    audio = torch.randn(300_000)
    taps = signal.firwin(2 * 48 * 160 + 1, 1 / 160, window=("kaiser", 10.0))
    whole = torch.from_numpy(signal.resample_poly(audio.numpy(), 147, 160, -1, taps)).float()
    assert torch.allclose(resample(audio, 48000, 44100), whole, atol=1e-5)


@pytest.mark.quick
def test_what_a_stream_holds_does_not_grow():
    def peak(blocks):
        tracemalloc.start()
        for _stems in model.stream(lambda: (torch.zeros(2, 2**16) for _ in range(blocks)), 2, blocks * 2**16, 16000):
            pass
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    model = separator(2)
    peak(1)
    assert peak(32) < 1.1 * peak(12)


def test_a_row_has_the_whole_jobs_memory_and_a_stream_leaves_the_track_out(cli, sweep):
    whole, streamed = sweep(*TRACK, "suite.track.length=600s", "suite.track.stream=false,true", "chunk_size=8s")
    assert whole["track_memory_bytes"] == 600 * 8000 * 4 * (2 + 6) and streamed["track_memory_bytes"] is None
    assert whole["host_memory_bytes"] - streamed["host_memory_bytes"] > 0.8 * whole["track_memory_bytes"]
    assert all(whole[name] == streamed[name] for name in ("peak_memory_bytes", "output_shape", "track_s"))
    assert " host" in cli("show").out


def test_a_track_that_breaks_the_limit_fits_as_a_stream(sweep):
    whole, streamed = sweep(*TRACK, "suite.track.length=60s", "suite.track.stream=false,true", "memory_limit=4MiB")
    assert whole["status"] == "oom" and "suite.track.stream=true" in whole["error"] and streamed["status"] == "ok"


def test_a_streamed_file_is_verified_against_the_whole_track(sweep):
    soundfile.write("song.flac", torch.randn(100_000, 1).numpy() / 9, 8000)
    lists = ["suite.track.stream=false,true", "variants=[suite.track.stream]"]
    streamed = sweep(*TRACK, "suite.track.file=song.flac", *lists, base=VERIFIED)[1]
    assert (streamed["status"], streamed["relative_error"], streamed["track_s"]) == ("ok", 0, 12.5)


def test_a_row_takes_four_workers_and_shows_its_phases(sweep, monkeypatch):
    from bench_runner.report.progress import Progress

    phases = []
    monkeypatch.setattr(Progress, "benchmark_advanced", lambda _, text: phases.append(text))
    (row,) = sweep(*TRACK, "suite.track.length=2s", "timing.processes=auto", "timing.target=0.0001")
    log = Path(f"outputs/xps/{row['signature']}/runs/{row['run_id']}.log").read_text()
    assert row["processes"] == 3 and log.count("[bench-runner]") == 4 + 1
    assert {"memory", "process 1, first step", "process 3, timing"} <= set(phases)


def test_a_stream_needs_chunks(cli):
    assert "needs chunks" in cli(*QUICK, *TRACK, "suite.track.stream=true", "suite.track.split=false", code=2).err
