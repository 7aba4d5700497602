"""Variants of `data`: their plan, and the check that they give the same samples."""

import pytest
import torch

from bench_runner.config.baseline import baseline_of, is_baseline, reference_of, variant_of
from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import Planner, plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.protocol import RecordedEpoch
from bench_runner.verify.samples import check
from bench_runner.verify.samples.comparing import compare
from bench_runner.verify.samples.fingerprints import fingerprints
from tests.fake_workers import in_process_pool
from tests.harness import ROOT, VERIFIED, steps, write

BASE = [*VERIFIED, *steps(), "suite=loader", "batch_size=4", "data=custom", "data.workers=0", "data.shuffle=false"]
IMAGES = ["model=resnet18", "model.num_classes=10", "chunk_size=16", "batch_size=4", "suite=loader", "data.workers=0"]


def verified(*overrides, **plan_options):
    _, variant = plan_sweep(overrides, **plan_options).experiments
    return check.verify_samples(in_process_pool().factory(variant.config, "loader"))


def planted(name, *overrides):
    """Checks the second value of the one key that is swept."""
    (key,) = (override.lstrip("+").partition("=")[0] for override in overrides if "," in override)
    target = f"data.target={ROOT}/tests/verify/planted_data.py:{name}"
    return verified(*BASE, target, *overrides, f"variants=[{key}]")


@pytest.mark.parametrize("change", ["+data.kwargs.how=plain,cache", "+data.kwargs.how=plain,dict", "data.workers=0,2"])
def test_another_way_to_the_same_samples_passes_over_two_whole_epochs(change):
    columns = planted("Signals", "data.shuffle=true", change).columns
    assert (columns["verification"], columns["verified_items"], columns["relative_error"]) == ("passed", 44, 0)


@pytest.mark.quick
def test_a_lossy_cache_is_judged_by_the_tolerance_in_the_epoch_that_it_serves():
    wide = "+data.kwargs.width=500"
    fp16 = planted("Signals", wide, "+data.kwargs.how=plain,float16")
    assert fp16.outcome == "passed" and 1e-4 < fp16.figures["relative_error"] < 2**-11
    bf16 = planted("Signals", wide, "+data.kwargs.how=plain,bfloat16")
    assert bf16.outcome == "failed" and "Sample 0 of the second epoch" in bf16.problem
    assert planted("Signals", wide, "+data.kwargs.how=plain,bfloat16", "verify.tolerance=0.01").outcome == "passed"


@pytest.mark.parametrize(
    ("name", "overrides", "words"),
    [
        ("Signals", "+data.kwargs.how=plain,last_wrong data.shuffle=true", ["index 21 "]),
        ("Signals", "+data.kwargs.how=plain,label verify.tolerance=0.5", ["Sample 13 ", "part 1"]),
        ("Signals", "+data.kwargs.how=plain,hole", ["Sample 13 ", "NaN"]),
        ("Signals", "+data.kwargs.how=plain,swapped", ["Sample 5 ", "another order"]),
        ("Signals", "+data.kwargs.how=plain,short", ["Sample 21 ", "21 samples, not 22"]),
        ("Signals", "data.drop_last=false,true", ["Sample 20 ", "20 samples, not 22"]),
        ("Signals", "+data.kwargs.how=augmented,augmented_cache", ["second epoch", "augmented samples"]),
        ("Signals", "+data.kwargs.how=augmented data.workers=0,2", ["Sample 0 ", "Only the data set's random numbers"]),
        ("Signals", "+data.kwargs.how=own_generator data.workers=0,2", ["Sample 4 ", "copies its state"]),
        ("Stream", "data.workers=0,2", ["Sample 4 ", "It repeats the data 2 times"]),
        ("Stream", "+data.kwargs.how=augmented data.workers=0,2", ["It repeats the data 2 times"]),
        ("Stream", "+data.kwargs.how=augmented data.workers=0,1", ["draws random numbers"]),
        ("Stream", "+data.kwargs.how=sharded data.workers=0,2", ["Sample 1 ", "another order"]),
        ("Stream", "+data.kwargs.how=plain,endless", ["Sample 16 ", "not 16"]),
        ("own_loader", "+data.kwargs.size=4,6", ["holds 6, not 4"]),
        ("own_loader", "+data.kwargs.how=plain,renamed", ["Sample 6 ", "name"]),
    ],
)
def test_a_mismatch_names_its_first_sample_and_its_cause(name, overrides, words):
    verification = planted(name, *overrides.split())
    assert (verification.outcome, verification.status) == ("failed", "mismatch")
    assert all(word in verification.problem for word in words), verification.problem
    assert ("repeats the data" in verification.problem) == any("repeats the data" in word for word in words)


@pytest.mark.parametrize("values", ["unseeded,plain", "plain,unseeded"])
@pytest.mark.quick
def test_a_data_set_that_cannot_be_replayed_is_an_error(values):
    verification = planted("Signals", f"+data.kwargs.how={values}")
    assert verification.status == "error" and "replayed: with data.kwargs.how=unseeded" in verification.problem


@pytest.mark.parametrize(
    ("how", "outcome"), [("cache", "partial"), ("last_wrong", "failed"), ("short", "failed"), ("bfloat16", "failed")]
)
@pytest.mark.quick
def test_of_a_long_epoch_the_start_the_end_and_the_length_are_compared(monkeypatch, how, outcome):
    monkeypatch.setattr("bench_runner.verify.samples.recording._MOST_SAMPLES", 20)
    verification = planted("Signals", "+data.kwargs.count=100000", f"+data.kwargs.how=plain,{how}")
    assert verification.outcome == outcome and verification.figures["verified_items"] == 2 * (3 + 2) * 4


@pytest.mark.parametrize("change", [torch.randn(30_000) / 100, torch.full((30_000,), 0.01), torch.eye(1, 30_000)[0]])
@pytest.mark.quick
def test_fingerprints_keep_the_distance_of_large_samples(change):
    def epochs(x):
        sample = {"position": 0, "index": 0, "parts": fingerprints({"x": x[None]}, items=1, root="")[0]}
        return 2 * [RecordedEpoch(samples=[sample], batch_sizes=[1], is_whole=True, length=1, workers=1)]

    x = torch.rand(30_000, generator=torch.Generator().manual_seed(0))
    error = compare(epochs(x + change), epochs(x), tolerance=1).error
    assert error == pytest.approx(float(change.norm() / x.norm()), rel=0.4)


@pytest.mark.quick
def test_a_format_and_its_path_change_together_in_a_preset(samples, tmp_path):
    entries = f"[{{data: image_folder, data.path: {samples}/images}}, {{data: zip, data.path: {samples}/images.zip}}]"
    write(tmp_path / "conf/sweep/formats.yaml", f"combinations: {entries}")
    overrides = [*VERIFIED, *IMAGES, "sweep=formats", "variants=[data,data.path]"]
    assert verified(*overrides, config_dirs=[tmp_path / "conf"]).outcome == "passed"

    _, variant = plan_sweep(overrides, config_dirs=[tmp_path / "conf"]).experiments
    assert variant_of(variant.config, "loader") == {"data": "zip", "data.path": f"{samples}/images.zip"}
    (again,) = Planner(Composer(), [], multirun=False).derive([variant.plain]).experiments
    assert baseline_of(again.config, "loader").data.source == "image_folder"


@pytest.mark.quick
def test_it_makes_no_difference_where_images_are_normalised(samples):
    data = ["data=image_folder", f"data.path={samples}/images", "data.collate=default,uint8"]
    assert verified(*VERIFIED, *IMAGES, *data, "variants=[data.collate]").outcome == "passed"


@pytest.mark.quick
def test_data_is_a_variant_only_where_it_is_timed_and_changes_no_signature():
    overrides = [*steps(), "suite=[train,pipeline]", "data.workers=0,4"]
    first, variant = plan_sweep([*overrides, "variants=[data.workers]"]).experiments
    assert [first.signature, variant.signature] == [plain.signature for plain in plan_sweep(overrides).experiments]
    config = variant.config
    assert not is_baseline(config, "pipeline") and baseline_of(config, "pipeline").data.workers == 0
    assert is_baseline(config, "train") and baseline_of(config, "train").data.workers == 4
    assert reference_of(config).data.workers == 4
    with pytest.raises(UsageError, match="suite=pipeline or loader"):
        plan_sweep([*steps(), "suite=train", "data.workers=0,4", "variants=[data.workers]"])
