import math
import shutil
from pathlib import Path

import numpy
import pytest

from tests.harness import ROOT, column, separator, write, write_track
from tests.separation.test_msst import TINY

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("soundfile")

TRACKS = [*separator(), "chunk_size=300", "data=stems", "data.path=set", "suite=validate"]
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def write_levels(name, levels, length=1000):
    write_track(f"set/test/{name}", [numpy.full(length, level / 16) for level in levels])


@pytest.mark.parametrize("more", ["suite.validate.shifts=2", "suite.validate.split=false", "optimize=jit"])
def test_sdr_and_loss_have_their_known_values(sweep, more):
    write_levels("a", [1, 1, 1, 5])  # Each source is estimated as a quarter of the mix, which is 2.
    write_levels("b", [4, 4, 0.5, -0.5], length=1700)
    write_track("set/train/c", [numpy.ones(10)] * 4)
    (row,) = sweep(*TRACKS, more)
    expected = {"a": [1, 1, 1, 5 / 3], "b": [2, 2, 1 / 3, 1 / 5]}
    for track, ratios in expected.items():
        assert list(row["sdr_by_track"][track].values()) == pytest.approx(
            [20 * math.log10(r) for r in ratios], abs=1e-3
        )
    assert row["sdr_by_source"]["vocals"] == pytest.approx(10 * math.log10(1 / 3), abs=1e-3)
    assert row["loss"] == pytest.approx((6 / 4 + 8 / 4) / 2 / 16, rel=1e-4)
    assert (row["cut_tracks"], row["realtime_factor"]) == (0, pytest.approx(2700 / 8000 / row["validation_s"]))


def test_a_track_that_is_cut_is_reported(sweep):
    write_levels("short", [1, 1, 1, 5], 400)
    write_levels("long", [1, 1, 1, 5], 1000)
    (row,) = sweep(*TRACKS, "suite.validate.max_length=500")
    assert row["cut_tracks"] == 1 and "1 of the tracks were cut" in row["warnings"]
    assert row["realtime_factor"] * row["validation_s"] == pytest.approx(900 / 8000)


def test_ranks_give_the_same_figures_as_one_on_an_odd_number_of_tracks(sweep):
    for number in range(3):
        write_levels(f"track {number}", [1, 2, number, 3 * number + 4])
    one, *several = sweep(*TRACKS, "world_size=1,2,4")
    for row in several:
        assert (row["loss"], row["sdr_db"]) == pytest.approx((one["loss"], one["sdr_db"]), rel=1e-9)
        assert (row["items"], len(row["rank_memory_bytes"])) == (3, row["world_size"])


def colours(task, each_pixel):
    model = ["model=custom", f"model.target={ROOT}/tests/known_data.py:NamesColours", f"model.task={task}"]
    return [*model, f"+model.kwargs.each_pixel={each_pixel}", "chunk_size=4", "suite=validate", "data.path=set"]


def save(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(numpy.array(rows, numpy.uint8)).save(path)


def test_top_1_accuracy_counts_each_image_once(sweep):
    for number, (folder, colour) in enumerate([("a", RED), ("a", RED), ("a", BLUE), ("b", GREEN), ("c", RED)]):
        save(f"set/val/{folder}/{number}.png", [[colour] * 8] * 8)
    rows = sweep(
        *colours("classification", False), "data=image_folder", "batch_size=2", "world_size=1,2", "optimize=default,jit"
    )
    assert column(rows, "top1_accuracy") == [3 / 5] * 4 and column(rows, "loss") == pytest.approx([rows[0]["loss"]] * 4)


def test_miou_is_over_the_whole_set_without_ignored_pixels(sweep):
    save("set/images/1.png", [[RED, RED, GREEN, GREEN]] * 4)
    save("set/masks/1.png", [[0, 1, 1, 255]] * 4)
    save("set/images/2.png", [[RED] * 4] * 4)
    save("set/masks/2.png", [[0] * 4] * 4)
    for row in sweep(*colours("segmentation", True), "data=segmentation_folder", "world_size=1,2"):
        assert row["iou_by_class"] == [5 / 6, 1 / 2, None] and row["miou"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("family", ["demucs", "msst"])
@pytest.mark.slow
def test_the_libraries_models_train_and_validate_on_stems(sweep, family):
    pytest.importorskip(family)
    noise = numpy.random.default_rng(0).normal(0, 0.1, (4, 9000))
    write_track("set/one", noise)
    write("tiny.yaml", TINY.replace("16000", "8000"))
    model = {
        "demucs": "model=demucs +model.kwargs={channels:4,depth:2,samplerate:8000} chunk_size=4096",
        "msst": "model=msst model.type=bs_roformer model.config=tiny.yaml",
    }[family]
    training, validation = sweep(*model.split(), "data=stems", "data.path=set", "suite=[pipeline,validate]")
    assert (training["status"], validation["status"]) == ("ok", "ok"), (training["error"], validation["error"])
    assert list(validation["sdr_by_source"]) == (
        ["vocals"] if family == "msst" else ["drums", "bass", "other", "vocals"]
    )


def test_a_validation_split_that_lacks_a_class_keeps_the_others_numbers(sweep):
    for path, colour in [("train/a", RED), ("train/b", GREEN), ("train/c", BLUE), ("val/c", BLUE)]:
        save(f"set/{path}/1.png", [[colour] * 8] * 8)
    assert column(sweep(*colours("classification", False), "data=image_folder"), "top1_accuracy") == [1]


def test_tracks_of_one_name_in_two_folders_both_count(sweep):
    for artist in ("x", "y"):
        write_levels(f"{artist}/intro", [1, 1, 1, 5])
    assert list(sweep(*TRACKS)[0]["sdr_by_track"]) == ["x/intro", "y/intro"]


@pytest.mark.slow
def test_a_long_track_is_taken_whole(sweep):
    levels = numpy.repeat([[1, 1, 1, 1], [1, 1, 1, 5]], [8000 * 345, 8000 * 15], 0)  # Only its end has an error.
    write_track("set/test/a", list(levels.T / 16), channels=2)
    (row,) = sweep(*TRACKS, "chunk_size=80000")
    assert row["sdr_by_track"]["a"]["drums"] == pytest.approx(10 * math.log10(360 / 15), abs=0.01), row["error"]


def test_a_short_stem_is_an_error(sweep):
    write_track("set/test/a", [numpy.full(length, 0.1) for length in (8000, 8000, 8000, 4000)])
    (row,) = sweep(*TRACKS)
    assert row["status"] == "error" and "differ in length" in row["error"]


def test_reproduce_notices_an_edit_that_keeps_the_size(sweep, cli):
    write_levels("a", [1, 1, 1, 5])
    (row,) = sweep(*TRACKS)
    shutil.copytree("set", "copy"), shutil.rmtree("set"), shutil.copytree("copy", "set", copy_function=shutil.copy)
    cli("reproduce", row["signature"])
    shutil.copy("set/test/a/vocals.wav", "set/test/a/drums.wav")
    assert "were edited" in " ".join(cli("reproduce", row["signature"], code=2).err.split())
