"""An exported separator, on whole tracks."""

from pathlib import Path

import numpy
import pytest
import torch

from bench_runner.portable.streams import resample
from tests import separators
from tests.exporting.folders import alone, python
from tests.harness import exported, needs, needs_shared_data
from tests.in_process import built

soundfile = pytest.importorskip("soundfile")
SMOOTHS = [
    *exported("Smooths", "[batch,2,chunk]"),
    "model.task=separation",
    "model.sample_rate=8000",
    "chunk_size=2000",
]
TRACK = ["suite=track", "suite.track.length=1s", "suite.track.shifts=2", "batch_size=2"]


@pytest.mark.parametrize(("rate", "wanted"), [(48000, 44100), (8000, 44100), (44100, 16000)])
@pytest.mark.quick
def test_resampling_keeps_a_tone_and_its_phase(rate, wanted):
    def tone(own):
        return torch.sin(2 * torch.pi * 0.45 * min(rate, wanted) * torch.arange(own).double() / own).float()

    middle = slice(wanted // 10, -wanted // 10)
    assert (resample(tone(rate), rate, wanted) - tone(wanted))[middle].abs().max() < 1e-3


@pytest.mark.parametrize("mode", ["default", pytest.param("openvino", marks=needs("openvino", "onnxscript"))])
@pytest.mark.slow
def test_separate_gives_what_the_benchmark_gave(exported_from, mode):
    overrides = [*SMOOTHS, *TRACK, f"optimize={mode}", "suite.track.overlap=0.1"]
    exported_from(*overrides)
    benchmark = built("track", *overrides)
    benchmark.step()
    torch.save((benchmark.mix, benchmark.output), "track.pt")
    alone("""
        mix, stems = torch.load("track.pt")
        assert error(model.separate(mix, 8000), stems) < 1e-6
    """)


@pytest.mark.slow
def test_tracks_of_any_length_rate_and_channels(exported_from):
    exported_from(*SMOOTHS, "optimize=jit")
    tone = numpy.sin(numpy.arange(22050) / 20) / 2
    soundfile.write("my song.flac", tone, 22050)
    alone("""
        net, plain = model.load(), original()
        def tones(rate, seconds):
            times = torch.arange(int(rate * seconds)) / rate
            return torch.stack([torch.sin(900 * times), torch.cos(400 * times)])
        for length in (1, 800, 2000, 2001, 27200):
            assert net.separate(torch.randn(2, length), 8000).shape == (4, 2, length)
        whole = plain(tones(8000, 1)[None])[0]
        assert error(net.separate(tones(8000, 1).numpy(), 8000), whole) < 0.01
        assert error(net.separate(tones(48000, 1), 48000)[..., ::6][..., 99:-99], whole[..., 99:-99]) < 0.01
        mono = tones(8000, 1)[:1]
        assert error(net.separate(mono, 8000), plain(mono.expand(1, 2, -1))[0].mean(1, keepdim=True)) < 0.01
        for kind, text, audio, rate in (
            (ValueError, "channels, time", torch.zeros(100, 2), 8000),
            (ValueError, "some samples", torch.zeros(2, 0), 8000),
            (ValueError, "NaN", torch.full((2, 9), torch.nan), 8000),
            (ValueError, "sample_rate", torch.zeros(2, 9), 44.1),
            (TypeError, "floats", torch.zeros(2, 9).short(), 8000),
        ):
            with pytest.raises(kind, match=text):
                net.separate(audio, rate)
    """)
    python("out/model.py", "my song.flac")
    stems = [soundfile.info(file) for file in sorted(Path("my song-stems").iterdir())]
    assert [(one.frames, one.samplerate, one.channels) for one in stems] == [(22050, 22050, 1)] * 4
    assert "holds WAV files already" in python("out/model.py", "my song.flac", code=1)
    soundfile.write("cut.wav", tone, 22050)
    Path("cut.wav").write_bytes(Path("cut.wav").read_bytes()[:9000])
    assert "cut short" in python("out/model.py", "cut.wav", "stems", code=1) and not Path("stems").exists()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("HTDemucs", marks=needs("demucs")),
        pytest.param("BS-RoFormer", marks=[needs("msst"), needs_shared_data]),
    ],
)
@pytest.mark.slow
def test_a_real_separator_needs_only_packages_that_install_together(exported_from, name):
    exported_from(*separators.narrow(name), "suite=track", "suite.track.length=0.2s")
    may_need_it = name == "BS-RoFormer" and torch.__version__ < "2.12"  # which msst's own pin allows
    assert ("msst" in Path("out/requirements.txt").read_text()) == may_need_it
    alone(f"""
        sys.modules.update({{}} if {may_need_it} else {{"msst": None}})
        stems = model.separate(torch.randn(1, 4800) / 10, 48000)
        assert stems.shape[1:] == (1, 4800) and stems.isfinite().all() and stems.any()
    """)
