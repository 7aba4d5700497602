"""With no limit typed, the answer loses nothing. A limit that is typed counts for the worst part."""

import re
from pathlib import Path

import numpy
import pytest
import torch

import bench_runner
from bench_runner.verify.basis import Basis, InputKind
from bench_runner.verify.loss import objection_to
from tests.fake_workers import sweep_in_process
from tests.harness import COMPARED, ROOT, VERIFIED, needs
from tests.hub.tiny import saved
from tests.in_process import built

Image = pytest.importorskip("PIL.Image")
TUNE = ["tune", *COMPARED, "timing.processes=4", "--max-size", "1"]


def lossy(name, shape, *more):
    return ["model=custom", f"model.target={ROOT}/tests/verify/lossy_models.py:{name}", f"model.input={shape}", *more]


def variant(name, shape, *more):
    return lossy(name, shape, "+model.kwargs.is_quick=false,true", "variants=[model.kwargs.is_quick]", *more)


def write_colours(counts, names="012"):
    """Each class is its picture's strongest channel."""
    chance = numpy.random.default_rng(0)
    for channel, (name, count) in enumerate(zip(names, counts, strict=True)):
        Path("pictures", name).mkdir(parents=True)
        for number in range(count):
            colour = chance.integers(0, 60, 3) + 180 * (numpy.arange(3) == channel)
            Image.new("RGB", (8, 8), tuple(map(int, colour))).save(f"pictures/{name}/{number}.png")
    return ["data=image_folder", "data.path=pictures", "chunk_size=8"]


@pytest.mark.slow  # two whole searches
@pytest.mark.parametrize("task", ["classification", "generic"])
def test_a_setting_that_changes_a_label_is_shown_with_the_flag_that_takes_it(cli, task):
    model = [*lossy("NearTies", "[batch,3,chunk,chunk]", f"model.task={task}"), *write_colours([20, 20, 20])]
    out = cli(*TUNE, *model, "precision=fp32,amp_bf16", "optimize=default").out
    flags = re.search(r"--m(in-agreement|ax-error) [\d.e%-]+( --max-error [\d.e-]+)?", " ".join(out.split()))
    assert flags and "precision=amp_bf16" not in out.partition("Best")[2].splitlines()[0], out
    out = cli(*TUNE, *model, "precision=fp32,amp_bf16", "optimize=default", *flags[0].split()).out
    assert "precision=amp_bf16" in out.partition("Best")[2].splitlines()[0], out


@pytest.mark.quick
def test_a_limit_on_labels_keeps_the_check_of_rounding():
    model = lossy("OffWhenTraced", "[batch,3,chunk,chunk]", "model.task=classification", *write_colours([9, 9, 9]))
    (row,) = sweep_in_process(*model, "suite=inference", "optimize=jit", "verify.min_agreement=0.99")
    assert (row["status"], row["label_agreement"]) == ("mismatch", 1), row["error"]


@pytest.mark.quick
def test_a_quiet_stem_counts():
    model = variant("LosesTheQuietStem", "[batch,2,chunk]", "model.task=separation", "model.sample_rate=8000")
    _, row = sweep_in_process(*model, "chunk_size=800", "suite=inference", "verify.min_snr_db=30")
    assert row["snr_db"] > 50 and row["worst_stem_snr_db"] < 1 and row["status"] == "mismatch"


@pytest.mark.quick
def test_a_rare_class_counts():
    model = variant("LosesTheRareClass", "[batch,3,chunk,chunk]", "model.task=segmentation")
    limits = ["verify.min_agreement=0.95", "verify.tolerance=1"]
    _, row = sweep_in_process(*model, "chunk_size=40", "suite=inference", *limits)
    assert row["label_agreement"] == pytest.approx(0.99) and row["worst_class_agreement"] < 0.001
    assert row["status"] == "mismatch"


@pytest.mark.parametrize(
    ("columns", "remedy"),
    [
        ({"verification": "partial", "weights": "random"}, "model.checkpoint"),
        ({"verification": "loss_only"}, "trained weights"),
        ({"verification": "partial", "verified_on": "views of one picture", "relative_error": 0.02}, "Give data"),
    ],
)
@pytest.mark.quick
def test_a_weak_check_says_what_would_let_it_be_recommended(columns, remedy):
    (row,) = sweep_in_process(*lossy("Colours", "[batch,3,8,8]"), "suite=inference", "optimize=jit")
    assert objection_to(row) is None and remedy in objection_to(row | columns).remedy


def test_a_rounded_setting_is_verified_on_the_input_that_was_given(sweep, warm_server):
    model = lossy("Colours", "[batch,3,chunk,chunk]", "model.task=classification", *write_colours([9, 9, 9]))
    (row,) = sweep(*model, "suite=inference", "precision=amp_bf16", base=VERIFIED)
    assert Basis.parse(row["verified_on"]).input is InputKind.REAL and row["verified_items"] == 27
    net, x = torch.nn.Linear(2, 1, bias=False), torch.tensor([[1000.0, 1001.0]])
    net.weight.data = torch.tensor([[1.0, -1.0]])  # bf16 cannot tell these two apart.
    table = bench_runner.benchmark(net, x, *VERIFIED, "suite=inference", "precision=amp_bf16", progress=False)
    assert table.status.item() == "mismatch"


@needs("transformers")
@pytest.mark.slow
def test_pictures_get_the_models_own_preprocessing_and_labels(sweep, cli):
    import transformers

    model = saved("ViTForImageClassification", id2label=dict(enumerate(["dog", "tabby, tabby cat", "car", "bus"])))
    processor = transformers.ViTImageProcessorPil(
        size={"height": 16, "width": 16}, image_mean=[0.1] * 3, image_std=[2] * 3
    )
    processor.save_pretrained("ViTForImageClassification")
    data = [*write_colours([1, 1, 0], ["bus", "tabby_cat", "dog"])[:2], "batch_size=2", "data.workers=0"]
    Path("pictures/dog").rmdir()
    validate = built("validate", *model, *data)
    pixels, labels = next(validate.examples()).content
    images = validate._feed.as_floats(pixels)
    theirs = processor([Image.open(f"pictures/{name}/0.png") for name in ("bus", "tabby_cat")], return_tensors="pt")
    assert labels.tolist() == [3, 1] and torch.allclose(images, theirs.pixel_values, atol=1e-6)
    Path("pictures/bus").rename("pictures/van")
    (row,) = sweep(*model, *data, "suite=validate")
    assert row["status"] == "error" and "the class van" in row["error"]


@pytest.mark.slow
def test_detr_takes_a_folder_of_pictures(sweep, on_hub):
    on_hub(name := "facebook/detr-resnet-50")
    settings = ["suite=inference", "chunk_size=64", "precision=amp_bf16", "verify.tolerance=1"]
    (row,) = sweep("model=hf", f"model.name={name}", *write_colours([1, 1, 1]), *settings, base=VERIFIED)
    assert row["status"] == "ok" and row["verified_on"] == "real input and weights", row["error"]
