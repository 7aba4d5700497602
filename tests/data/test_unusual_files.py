"""Each file of a data set is read rightly, or named."""

import hashlib
import shutil
from pathlib import Path

import numpy
import pandas
import pytest
import torch

from bench_runner.benchmarks.benchmark import build_benchmark
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.planning.planner import Planner
from bench_runner.core.errors import UsageError
from bench_runner.data.items import Wanted
from bench_runner.data.sources.build import build_data
from bench_runner.devices.cpu import Cpu
from bench_runner.models.images.decoding import decode
from bench_runner.portable.audio_file import length_of, read_audio
from bench_runner.status import DataError
from tests.harness import QUICK, config_of, convnet, experiment, separator, write, write_track
from tests.in_process import built

Image = pytest.importorskip("PIL.Image")
soundfile = pytest.importorskip("soundfile")

IMAGES = [*convnet(), "data=image_folder", "data.path=set", "data.workers=0"]
STEMS = [*separator(), "chunk_size=100", "data=stems", "data.path=set", "data.shift=0", "data.workers=0"]
RAMP = numpy.arange(200) / 1024


def save(*names, value=0):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), value).save(Path("set", name))


def opened(*overrides, is_training=True):
    """The data set of images, and its warnings."""
    warnings = []
    wanted = Wanted((3, 8, 8), 1, is_training, 0, warn=warnings.append)
    return build_data(config_of("suite=loader", *(overrides or IMAGES)).data, wanted), "\n".join(warnings)


def items(data):
    """Each image's grey value and class."""
    return [(image.getpixel((0, 0))[0], label) for image, label in map(data.read, range(len(data)))]


@pytest.mark.parametrize(
    "splits",
    [
        "train dev test",
        "train eval",
        "train2017 val2017 test2017",
        "seg_train seg_test seg_pred",
        "TrainSet ValidationImages",
        "training_set test_set",
        "train val unlabeled extra noisy",
    ],
)
@pytest.mark.quick
def test_the_split_is_used(splits):
    for value, split in enumerate(splits.split()):
        save(f"{split}/dog/1.png", *[f"{split}/cat/1.png"] * (not value), value=value)
    assert items(opened()[0]) == [(0, 0), (0, 1)]
    assert items(opened(is_training=False)[0]) == [(1, 1)]


@pytest.mark.parametrize(
    "classes",
    ["car train", "freight_train test_tube", "a/images b/images c/images bullet_train/images test_tube/images"],
)
@pytest.mark.quick
def test_classes_that_sound_like_splits(classes):
    save(*(f"{name}/1.png" for name in classes.split()))
    data, warnings = opened()
    assert [label for _, label in items(data)] == list(range(len(classes.split()))) and not warnings


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/a train/b holdout/a holdout/b", "whether the folders of .* are splits: holdout, train"),
        ("train2017 val2017 unlabeled2017", "are splits: train2017, unlabeled2017, val2017"),
        ("train2014/a train2017/a val2017/a", "several splits for training: train2014, train2017"),
    ],
)
@pytest.mark.quick
def test_an_ambiguous_layout_is_named_and_data_split_settles_it(folders, message):
    save(*(f"{name}/1.png" for name in folders.split()))
    with pytest.raises(DataError, match=message):
        opened()
    first = folders.split()[0].partition("/")[0]
    assert len(opened(*IMAGES, f"data.split={first}")[0]) == folders.count(first)
    assert len(opened(*IMAGES, "data.split=.")[0]) == len(folders.split())


@pytest.mark.quick
def test_folders_with_the_same_classes_may_be_splits():
    save(*(f"{fold}/{name}/1.png" for fold in ("fold1", "fold2") for name in "ab"))
    assert "may be splits, but are all read together: fold1, fold2" in opened()[1]


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float32", 1), ("float32", 255), ("float32", 65535), ("int32", 255), ("int32", 65535), ("int32", 2**31 - 1)],
)
@pytest.mark.quick
def test_a_tiff_of_32_bits(dtype, white):
    Image.fromarray((numpy.array([[0, 0.2, 0.8]]) * white).astype(dtype)).save("a.tif")
    assert numpy.asarray(decode("a.tif", "a.tif", 1)).tolist() == [[0, 51, 204]]


@pytest.mark.parametrize("values", [(-1.0, 1.0), (0.0, 3.0), (0.0, float("nan")), (-1000, 3000), (0, 1000)], ids=str)
@pytest.mark.quick
def test_a_tiff_of_an_unknown_range_is_named(values):
    Image.fromarray(numpy.array([values], "float32" if isinstance(values[0], float) else "int32")).save("a.tif")
    with pytest.raises(DataError, match=r"a\.tif holds values from"):
        decode("a.tif", "a.tif", 3)


@pytest.mark.parametrize("suffix", [".avif", ".jp2"])
@pytest.mark.quick
def test_newer_formats(suffix):
    if suffix not in Image.registered_extensions():
        pytest.skip(f"this Pillow cannot write {suffix}")
    save("a/1.png", f"b/1{suffix}", value=100)
    assert items(opened()[0]) == [(100, 0), (pytest.approx(100, abs=2), 1)]


def test_whatever_is_left_out_is_in_the_rows_warnings(sweep):
    save("train/b/1.png", "train/c/...and more.png", "train/loose.png", "train/.old/1.png", "val/b/1.png")
    for name in ("train/b/2.heic", "train/b/3.heic", "train/notes.txt", "train/.DS_Store", "val/b/4.heic"):
        write(f"set/{name}", "x")
    Path("set/train/a").mkdir()
    Path("set/train/a/gone.png").symlink_to("nowhere.png")
    Path("set/train/b/loop.png").symlink_to("loop.png")
    (row,) = sweep(*IMAGES, "suite=loader")
    assert (row["status"], row["data_items"]) == ("ok", 2)
    assert sorted(line for line in row["warnings"].splitlines() if "left out" in line) == [
        "A file is of a kind that is not read, so train/b/2.heic and 1 more like it are left out of the data set.",
        "A link leads nowhere, so train/a/gone.png and 1 more like it are left out of the data set.",
        "A name is hidden by its leading dot, so train/.old/ is left out of the data set.",
        "An image is in no class folder, so train/loose.png is left out of the data set.",
    ]
    assert items(opened()[0]) == [(0, 1), (0, 2)]  # The dangling link's class keeps its number.


def test_a_warning_about_a_name_that_is_not_utf_8_costs_no_row(cli):
    save("a/1.png")
    write("set/a/caf\udce9.heic", "x")
    cli(*QUICK, *IMAGES, "suite=loader")
    assert r"caf\udce9.heic is left out" in pandas.read_parquet("outputs/results.parquet").warnings.item()


@pytest.mark.quick
def test_dotted_names_in_an_archive():
    save("a/.5 cm.png", "a/.hidden.png", "b/1.png")
    data, warnings = opened(*convnet(), "data=zip", f"data.path={shutil.make_archive('set', 'zip', 'set')}")
    assert len(data) == 2 and "a/.hidden.png is left out" in warnings


@pytest.mark.quick
def test_a_set_of_dangling_links_says_where_they_lead():
    Path("set").mkdir()
    Path("set/a").symlink_to("unmounted/a")
    with pytest.raises(UsageError, match="set/a to unmounted/a"):
        experiment(*IMAGES)


@pytest.mark.quick
def test_a_dangling_mask_and_one_with_no_image():
    save("images/1.png", "images/2.png", "masks/1.png", "masks/3.png")
    Path("set/masks/2.png").symlink_to("nowhere")
    data, warnings = opened("model=segnet", "data=segmentation_folder", "data.path=set")
    assert len(data) == 1 and "masks/2.png is left out" in warnings and "images/2.png and 1 more" in warnings


def tracks_of(benchmark):
    return [track.name for track in benchmark.feed.loader.source.tracks], "\n".join(benchmark.warnings)


@pytest.mark.quick
def test_dotted_uneven_and_dangling_tracks():
    for name in ("...Baby One More Time", ".38 Special - Hold On", "linked"):
        write_track(f"set/{name}", [RAMP] * 4)
    write_track("set/uneven", [RAMP, RAMP[:50], RAMP, RAMP])
    write("set/packed/vocals.m4a", "x")
    Path("set/linked/bass.wav").unlink()
    Path("set/linked/bass.wav").symlink_to("nowhere")
    names, warnings = tracks_of(built("loader", *STEMS))
    assert names == ["...Baby One More Time", ".38 Special - Hold On", "uneven"]
    for part in ("uneven/bass.wav has 50 of 200 samples", "linked/bass.wav is left out", "packed/vocals.m4a is left"):
        assert part in warnings


@pytest.mark.quick
def test_a_signature_made_without_dotted_tracks_still_runs_without_them():
    write_track("set/a", [RAMP] * 4)
    old = experiment(*STEMS, "suite=loader")
    listed = "".join(f"a/{path.name}\0{path.stat().st_size}\0" for path in sorted(Path("set/a").iterdir()))
    assert old.plain["pins"]["data.path"] == "listing:" + hashlib.sha256(listed.encode()).hexdigest()
    write_track("set/...b", [RAMP] * 4)
    (again,) = Planner(Composer(), [], multirun=False).derive([old.plain | {"data_stamp": None}]).experiments
    assert again.signature == old.signature != experiment(*STEMS, "suite=loader").signature
    with torch.enable_grad():
        names, warnings = tracks_of(build_benchmark("loader", Config.model_validate(again.plain), Cpu()))
    assert names == ["a"] and "...b/ is left out" in warnings


NOISE = numpy.random.default_rng(0).integers(-9999, 9999, (70_000, 2)) / 2**15


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "ogg", "rf64", "w64"])
@pytest.mark.quick
def test_audio_that_is_cut_short_is_named(suffix):
    soundfile.write(path := Path(f"a.{suffix}"), NOISE, 8000)
    assert read_audio(str(path), 8000, 2).shape == (2, 70_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=f"a.{suffix} (is cut short|cannot be read)"):
        read_audio(str(path), 8000, 2)


@pytest.mark.parametrize(
    ("suffix", "place", "size"), [("flac", 22, 0), ("wav", 40, 2**32 - 1), ("wav", 40, 0x7FFFF000)]
)
@pytest.mark.quick
def test_audio_that_was_written_to_a_pipe_has_no_length(suffix, place, size):
    write_track("set/a", [NOISE[:, 0]] * 4, suffix=f".{suffix}")
    with Path(path := f"set/a/bass.{suffix}").open("r+b") as file:
        file.seek(place)
        file.write(size.to_bytes(4, "little"))
    assert read_audio(path, 8000, 1)[0].tolist() == NOISE[:, 0].tolist()
    data = built("loader", *STEMS).feed.loader.source
    assert len(data) == 700 and data.read(699)[1, 0].tolist() == NOISE[-100:, 0].tolist()


@pytest.mark.quick
def test_an_mp3_file_is_read_to_its_end():
    soundfile.write("a.mp3", numpy.sin(numpy.arange(70_000) / 9) / 2, 8000)
    whole = read_audio("a.mp3", 8000, 1)
    assert whole.shape == (1, 70_000) and read_audio("a.mp3", 8000, 1, 5000, 68_000).shape == (1, 2000)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.quick
def test_ink_on_a_transparent_ground_is_seen_on_white(mode):
    picture = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    picture.putpixel((0, 0), (0, 0, 0, 255))
    (picture.quantize() if mode == "P" else picture.convert(mode)).save("ink.png")
    assert numpy.asarray(decode("ink.png", "ink.png", 3))[0].tolist() == [[0, 0, 0], [255, 255, 255]]


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
@pytest.mark.parametrize("bitrate_mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.quick
def test_an_mp3_is_whole_or_refused(rate, bitrate_mode):
    noise = numpy.random.default_rng(0).uniform(-0.3, 0.3, (2 * rate, 2))
    soundfile.write("whole.mp3", noise, rate, bitrate_mode=bitrate_mode, compression_level=0.5)
    whole = Path("whole.mp3").read_bytes()
    Path("tagged.mp3").write_bytes(b"ID3\3\0\0\0\0\0\x20" + bytes(32) + whole + b"TAG" + bytes(125))
    for name in ("whole.mp3", "tagged.mp3"):
        assert length_of(name, rate) == 2 * rate
    for data, cause in ((2 * whole, "several MP3 files"), (whole[: len(whole) // 2], "cut")):
        Path(f"{cause}.mp3").write_bytes(data)
        with pytest.raises(DataError, match=f"mp3 .*{cause}"):
            length_of(f"{cause}.mp3", rate)
