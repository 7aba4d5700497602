import random
import shutil
import zipfile
from pathlib import Path

import numpy
import pytest
import torch

from bench_runner.core.errors import UsageError
from bench_runner.models.images import crops
from bench_runner.status import DataError
from tests.harness import experiment, write
from tests.in_process import built, first_batches

Image = pytest.importorskip("PIL.Image")
h5py = pytest.importorskip("h5py")

RESNET = ["model=resnet18", "chunk_size=16", "batch_size=4"]
SEGNET = [
    "model=segnet",
    "model.width=8",
    "chunk_size=16",
    "data=segmentation_folder",
    "data.path=set",
    "data.workers=0",
]
PLAIN = ["data.mean=[0,0,0]", "data.std=[1,1,1]"]


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, numpy.ndarray) else image).save(path, **options)


def flat(value, mode="RGB", size=(24, 20)):
    return Image.new(mode, size, value)


@pytest.mark.parametrize("more", [[], ["data.prefetcher=true"], ["data.workers=0", "data.collate=uint8"]], ids=str)
@pytest.mark.parametrize(("source", "name"), [("image_folder", "images"), ("zip", "images.zip"), ("hdf5", "images.h5")])
def test_every_format_gives_the_same_batches(samples, source, name, more):
    expected = first_batches(20, *RESNET, "data=image_folder", f"data.path={samples}/images", "data.workers=0")
    batches = first_batches(20, *RESNET, f"data={source}", f"data.path={samples}/{name}", *more)
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    assert not torch.equal(expected[0][0], expected[16][0])  # The second pass is another one.


@pytest.mark.parametrize("source", ["image_folder", "zip"])
def test_a_folder_as_people_really_have_it(source):
    red, grey = (200, 0, 0), (100, 100, 100)
    save("set/a/1.JPG", flat(red), format="JPEG")
    save("set/a/2.jpeg", flat(red).convert("CMYK"), format="JPEG")
    save("set/a/deeper/3 é.PNG", flat((*red, 255), "RGBA"), format="PNG")
    save("set/a/4.png", flat(red).convert("P", palette=Image.Palette.ADAPTIVE))
    save("set/b/1.jpg", flat(100, "L"))
    save("set/b/2.png", numpy.full((20, 24), 100 * 257, numpy.uint16))
    save("set/b/3.JPEG", flat(grey), format="PNG")
    save("set/b/4.png", flat((100, 255), "LA"))
    for junk in (".DS_Store", "a/.DS_Store", "a/._1.JPG", "__MACOSX/a/._1.JPG", "b/Thumbs.db", "b/notes.txt"):
        write(f"set/{junk}", "junk")
    path = shutil.make_archive("set", "zip", ".", "set") if source == "zip" else "set"
    [(images, labels)] = first_batches(
        1, *RESNET, *PLAIN, "batch_size=8", f"data={source}", f"data.path={path}", "data.shuffle=false"
    )
    assert labels.tolist() == [0] * 4 + [1] * 4
    torch.testing.assert_close(images.mean((2, 3)) * 255, torch.tensor([red] * 4 + [grey] * 4).float(), atol=2, rtol=0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", ["image_folder", "zip"])
def test_a_corrupt_image_is_named(sweep, source, workers):
    save("set/a/good.jpg", flat(0))
    save("set/a/cut short.jpg", numpy.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=numpy.uint8))
    Path("set/a/cut short.jpg").write_bytes(Path("set/a/cut short.jpg").read_bytes()[:900])
    path = shutil.make_archive("set", "zip", "set") if source == "zip" else "set"
    (row,) = sweep(*RESNET, "suite=loader", f"data={source}", f"data.path={path}", f"data.workers={workers}")
    assert row["status"] == "error" and "a/cut short.jpg" in row["error"] and "Traceback" not in row["error"]


@pytest.mark.parametrize(("training", "validation"), [("training", "validation"), ("Train", "Val")])
def test_any_spelling_of_the_splits_numbers_the_classes_as_in_training(training, validation):
    for folder in (f"{training}/a", f"{training}/b", f"{training}/c", f"{validation}/c"):
        save(f"set/{folder}/1.png", flat(0))
    [(_, labels)] = first_batches(1, *RESNET, "data=image_folder", "data.path=set", f"data.split={validation}")
    assert labels.tolist() == [2]


@pytest.mark.quick
def test_a_lone_training_split_is_not_validated_on():
    save("set/training/a/1.png", flat(0))
    with pytest.raises(DataError, match="no split for validation"):
        built("validate", *RESNET, "data=image_folder", "data.path=set")


def test_hdf5_of_pixels_and_of_the_wrong_form():
    with h5py.File("set.h5", "w") as file:
        file["x"], file["labels"] = numpy.full((4, 20, 20, 3), 51, numpy.uint8), [[0], [1], [2], [3]]
        file["floats"] = numpy.zeros((4, 3, 20, 20))
    common = [*RESNET, *PLAIN, "data=hdf5", "data.path=set.h5", "data.shuffle=false"]
    [(images, labels)] = first_batches(1, *common, "data.images=x")
    assert labels.tolist() == [0, 1, 2, 3] and images.unique().tolist() == [pytest.approx(0.2)]
    for override, message in [
        ("data.images=floats", "float64 of shape"),
        ("seed=0", "no array images. Set data.images"),
    ]:
        with pytest.raises(DataError, match=message):
            built("loader", *common, override)
    with pytest.raises(DataError, match="4 classes, and the model 3"):
        built("loader", *common, "data.images=x", "model.num_classes=3")


def test_a_data_set_enters_the_signature_by_its_listing(cli, samples):
    def sign(path, source="image_folder"):
        return experiment(*RESNET, "suite=loader", f"data={source}", f"data.path={path}").signature

    shutil.copytree(samples / "images", "moved")
    write("moved/.DS_Store", "junk")
    assert sign("moved") == sign(samples / "images")
    signature = cli(*RESNET, "suite=loader", "data=image_folder", "data.path=moved", "dry_run=true").out.split("\n")[1][
        :12
    ]
    Path("moved/train/red/000.jpg").unlink()
    assert sign("moved") != signature
    assert "were added, removed or resized" in cli("reproduce", signature, code=2).err
    shutil.copy(samples / "images.zip", "more.zip")
    with zipfile.ZipFile("more.zip", "a") as archive:
        archive.writestr("train/red/new.jpg", "x")
    assert sign("more.zip", "zip") != sign(samples / "images.zip", "zip")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=set", "Add data=image_folder"),
        ("data=image_folder", "data.path is required"),
        ("data=image_folder data.path=sett", "does not exist"),
        ("data=zip data.path=set", "takes a file"),
        ("data=stems data.path=set", "is for separation"),
        ("suite=validate", "needs real data"),
        ("suite=loader data.collate=fast", "default, uint8 or file.py:name"),
    ],
)
@pytest.mark.quick
def test_wrong_data_settings(overrides, message):
    write("set/a/1.jpg", "")
    with pytest.raises(UsageError, match=message):
        experiment(*overrides.split())


@pytest.mark.quick
def test_random_crops_keep_to_their_areas_and_shapes_and_the_centre_is_the_centre():
    chance = random.Random(0)
    boxes = numpy.array([crops.random_box((400, 300), (32, 32), 0.08, chance) for _ in range(2000)])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    areas = widths * heights / (400 * 300)
    assert boxes.min() == 0 and (boxes[:, 2:].max(0) == (400, 300)).all()
    assert (
        0.078 < areas.min() < 0.09 and areas.max() > 0.9 and 0.74 < min(widths / heights) < max(widths / heights) < 1.35
    )
    assert crops.centre_box((400, 256), (224, 224), 0.875) == (88, 16, 312, 240)


@pytest.mark.quick
def test_masks_follow_their_images_through_crops_and_flips():
    labels = numpy.zeros((64, 64), numpy.uint8)
    labels[:, 32:] = 2
    save("set/images/one.JPG", labels * 127, format="PNG")
    mask = Image.fromarray(labels)
    mask.putpalette([9, 9, 9, 0, 255, 0, 255, 0, 0])
    save("set/masks/one_mask.png", mask)
    batches = first_batches(20, *SEGNET, *PLAIN)
    for images, masks in batches:
        assert ((images[:, 0] > 0.5) * 2 == masks).float().mean() > 0.93
    assert {(int(masks[0, 0, 0]), int(masks[0, 0, -1])) for _, masks in batches} >= {(0, 2), (2, 0)}


@pytest.mark.quick
def test_cityscapes_ids_become_its_training_classes():
    ids = numpy.array([[0, 7, 8, 9], [11, 24, 26, 33]], numpy.uint8)
    for split in ("train", "val"):
        save(f"set/leftImg8bit/{split}/ulm/ulm_01_19_leftImg8bit.png", flat(0, size=(4, 2)))
        save(f"set/gtFine/{split}/ulm/ulm_01_19_gtFine_labelIds.png", ids)
        save(f"set/gtFine/{split}/ulm/ulm_01_19_gtFine_color.png", flat((1, 2, 3), size=(4, 2)))
    data = built("loader", *SEGNET).feed.loader.source
    assert len(data) == 1 and numpy.asarray(data.read(0)[1]).tolist() == [[255, 0, 1, 255], [2, 11, 13, 18]]


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("other.png", flat(1, "L"), "have no mask of their name, such as .*one.png"),
        ("one.png", flat((255, 0, 0)), "masks/one.png holds colours"),
        ("one.png", flat(19, "L"), "masks/one.png has the class 19"),
        ("one.png", flat(1, "L", (5, 5)), "masks/one.png is 5x5"),
    ],
)
@pytest.mark.quick
def test_a_wrong_mask_is_named(name, mask, message):
    save("set/images/one.png", flat(0))
    save(f"set/masks/{name}", mask)
    with pytest.raises(DataError, match=message):
        first_batches(1, *SEGNET)


@pytest.mark.quick
def test_a_black_and_white_mask_of_two_classes():
    save("set/train/images/one.png", flat(0))
    save("set/train/masks/one.png", flat(255, "L"))
    assert first_batches(1, *SEGNET, "model.num_classes=2")[0][1].unique().tolist() == [1]
