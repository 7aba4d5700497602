from pathlib import Path

import numpy
import pytest
import torch

from bench_runner.separation import augment
from bench_runner.separation.stems import targets_of
from bench_runner.status import DataError
from tests.harness import separator, write, write_track
from tests.in_process import built

pytestmark = pytest.mark.quick

soundfile = pytest.importorskip("soundfile")

STEMS = [*separator(), "chunk_size=100", "data=stems", "data.path=set", "data.shift=20"]
RAMP = numpy.arange(200) / 1024


def data_set(*overrides):
    return built("loader", *STEMS, *overrides).feed.loader.source


def test_mono_short_and_flac_tracks_among_clutter():
    write_track("set/a long one", [RAMP, -RAMP, 2 * RAMP, 0 * RAMP], suffix=".flac")
    write_track("set/b short", [RAMP[:30]] * 4, channels=1, suffix=".WAV")
    soundfile.write("set/b short/mixture.wav", RAMP, 8000)
    for junk in (".DS_Store", "b short/._drums.WAV", "__MACOSX/b short/drums.wav"):
        write(f"set/{junk}", "junk")
    data = data_set()
    assert len(data) == 5 + 1
    assert data.read(2)[:, 1, 0].tolist() == [40 / 1024, -40 / 1024, 80 / 1024, 0]
    short = data.read(5)
    assert short.shape == (4, 2, 120) and short[3, 1].tolist() == [*RAMP[:30], *[0] * 90]


def test_only_the_segment_is_read(monkeypatch):
    write_track("set/track", [numpy.zeros(100_000)] * 4)
    data, frames, read = data_set(), [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *a, **k: frames.append(len(got := read(*a, **k))) or got)
    data.read(1000)
    assert frames == [120] * 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: soundfile.write(path, RAMP, 48000), "b/bass.wav has 48000 samples a second"),
        (lambda path: path.write_bytes(b"RIFF????"), "b/bass.wav cannot be read"),
        (Path.unlink, "set/b has no bass.wav"),
    ],
)
def test_a_wrong_file_is_named(spoil, message):
    for name in "ab":
        write_track(f"set/{name}", [RAMP] * 4)
    spoil(Path("set/b/bass.wav"))
    with pytest.raises(DataError, match=message):
        data_set()


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ("[vocals,drums,bass,other]", [8, 1, 2, 4]),
        ("[vocals,other]", [8, 7]),
        ("[drums,other]", [1, 14]),
        ("[instrumental]", [7]),
        ("[other]", [4]),
    ],
)
def test_the_model_says_which_sources_it_returns(sources, expected):
    write_track("set/a", [numpy.full(200, level / 16) for level in (1, 2, 4, 8)])
    data = data_set(f"+model.kwargs.sources={sources}")
    assert (targets_of(data.read(0), data.routing)[:, 0, 0] * 16).tolist() == expected


@pytest.fixture
def stems():
    """Each value says where it came from."""
    item, source, channel, time = torch.meshgrid(*map(torch.arange, (8, 4, 2, 10)), indexing="ij")
    return (1 + 1000 * item + 100 * source + 10 * channel + time).float()


def chance():
    return torch.Generator().manual_seed(0)


def test_shift_moves_each_source_by_its_own_offset(stems):
    offsets = augment.shift(stems, 6, chance()) - stems[..., :6]
    assert (offsets == offsets[..., :1, :1]).all() and offsets.unique().tolist() == [0, 1, 2, 3]
    assert len(offsets[0].unique()) > 1


@pytest.mark.parametrize(
    ("flip", "flipped"), [(augment.flip_channels, lambda x: x.flip(2)), (augment.flip_sign, torch.neg)]
)
def test_a_flip_takes_about_half_of_the_sources_whole(stems, flip, flipped):
    result = flip(stems, chance())
    changed, kept = ((result == other).flatten(2).all(2) for other in (flipped(stems), stems))
    assert (changed ^ kept).all() and 10 <= changed.sum() <= 22


def test_scale_gives_each_source_one_factor(stems):
    factors = augment.scale(stems, chance()) / stems
    torch.testing.assert_close(factors, factors[..., :1, :1].expand_as(factors))
    assert 0.25 <= factors.min() < 0.35 and 1.1 < factors.max() <= 1.25


def test_remix_moves_sources_between_the_items_of_a_group(stems):
    origins = (augment.remix(stems, chance()) - stems % 1000) / 1000
    assert (origins == origins[..., :1, :1]).all()
    origins = origins[..., 0, 0]
    assert origins[:4].sort(0).values.T.tolist() == [[0, 1, 2, 3]] * 4 and origins[4:].min() == 4
    assert (origins != origins[:, :1]).any() and augment.remix(stems[:3], chance()).equal(stems[:3])
