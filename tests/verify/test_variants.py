import json
import shutil

import pytest
import torch

from bench_runner.config.planning.groups import work_of
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.run.originals import code_named_by
from bench_runner.status import Status
from bench_runner.store.rows import signature_rows
from bench_runner.store.snapshots.taking import Snapshots
from bench_runner.store.snapshots.unpacked import UnpackedSnapshots
from tests import exported_models
from tests.fake_workers import sweep_in_process
from tests.harness import COMPARED, ROOT, column, exported, write

MODELS = f"{ROOT}/tests/exported_models.py"
KINDS = [*exported("Attention", "[batch,6,8]", kind="math,fused,unscaled"), "variants=[model.kwargs.kind]"]


@pytest.mark.quick
def test_a_right_variant_passes_on_shared_weights_and_a_wrong_one_is_a_mismatch():
    rows = sweep_in_process(*KINDS, "suite=default")
    assert column(rows, "status") == ["ok"] * 4 + ["mismatch"] * 2, column(rows, "error")
    assert column(rows, "is_baseline") == [True] * 2 + [False] * 4
    for row in rows[2:4]:
        assert (row["variant"], row["shared_weights"]) == ({"model.kwargs.kind": "fused"}, 1)
        assert row["verification"] in ("passed", "partial") and "first value's weights" in row["warnings"]
    assert rows[4]["error"].startswith("Against model.kwargs.kind=math: The output differs")


def test_it_is_paired_recommended_and_reproduced(cli, store):
    words = [*COMPARED, *KINDS, "+model.kwargs.wait_s=0.02"]
    said = " ".join(cli("-m", *words).out.split())
    assert "against precision=fp32 optimize=default model.kwargs.kind=math" in said
    assert said.count("Recommendation") == 1 and "Use model.kwargs.kind=fused precision=fp32" in said
    fused = plan_sweep(words).experiments[1].signature
    cli("reproduce", fused)
    rows = signature_rows(store, fused)
    assert len(rows) == 2 and all(row["speedup"] > 5 and row["verification"] for row in rows)
    cli("reproduce", fused, "batch_size=2", "model.kwargs.wait_s=0")
    changed = plan_sweep([*words, "batch_size=2", "+model.kwargs.wait_s=0"]).experiments[1].signature
    (again,) = signature_rows(store, changed)
    assert again["status"] == "ok" and again["baseline_time_s"] < 0.01


def test_tune_chooses_among_them(cli):
    words = [*COMPARED, *KINDS, "+model.kwargs.wait_s=0.02", "timing.processes=4", "precision=fp32", "optimize=default"]
    answer = json.loads(cli("tune", *words, "--max-size", "1", "--format=json").out)
    dropped = {candidate["setting"]: candidate["dropped"] for candidate in answer["settings"]}
    assert dropped["fp32 default model.kwargs.kind=unscaled"].startswith(Status.MISMATCH)
    best = answer["best"]
    assert (best["batch_size"], best["variant"], best["precision"]) == (1, {"model.kwargs.kind": "fused"}, "fp32")


@pytest.mark.quick
def test_a_rewritten_block_with_other_names():
    targets = f"model.target={MODELS}:Apart,{MODELS}:Joined"
    _, row = sweep_in_process(*exported("Apart"), targets, "variants=[model.target]")
    assert (row["verification"], row["shared_weights"], row["verified_with_made_up_weights"]) == ("passed", 0, False)


@pytest.mark.quick
def test_a_checkpoint_is_judged_on_its_own_weights():
    for name in "ab":
        torch.save(exported_models.Apart().state_dict(), f"{name}.pt")
    _, row = sweep_in_process(*exported("Apart"), "model.checkpoint=a.pt,b.pt", "variants=[model.checkpoint]")
    assert (row["status"], row["shared_weights"]) == ("mismatch", 0)


def test_a_lower_overlap_is_a_mismatch_unless_its_loss_is_allowed(samples):
    model = [
        *exported("Smooths", "[batch,2,chunk]"),
        "model.task=separation",
        "chunk_size=2000",
        "suite=[inference,track]",
    ]
    track = [f"suite.track.file={min(samples.glob('stems/**/*.wav'))}", "suite.track.length=0.5s"]
    overlaps = ["verify.min_snr_db=null,10", "suite.track.overlap=0.5,0", "variants=[suite.track.overlap]"]
    rows = sweep_in_process(*model, *track, *overlaps)
    assert column(rows, "is_baseline") == [True, True, True, False] * 2
    strict, lenient = rows[3], rows[7]
    assert strict["status"] == "mismatch" and "min_snr_db" in strict["error"]
    assert lenient["verification"] == "passed" and lenient["snr_db"] == pytest.approx(strict["snr_db"])


@pytest.mark.quick
def test_variants_are_one_group_and_change_no_signature():
    with_them, without = (plan_sweep(words).experiments for words in (KINDS, KINDS[:-1]))
    assert [xp.signature for xp in with_them] == [xp.signature for xp in without]
    assert [len({work_of(xp.plain) for xp in sweep}) for sweep in (with_them, without)] == [1, 3]


def test_the_first_values_code_is_in_the_snapshot_and_needs_trust(store, tmp_path):
    for folder in ("old", "new"):
        shutil.copy(MODELS, write(f"{folder}/net.py", ""))
    targets = ["model.target=old/net.py:Apart,new/net.py:Joined", "variants=[model.target]"]
    plain = plan_sweep([*exported("Apart"), *targets]).experiments[1].plain
    assert f"model.target={tmp_path}/old/net.py:Apart" in code_named_by(plain)
    with UnpackedSnapshots(store, tmp_path) as snapshots:
        unpacked = snapshots.of(Snapshots(store, print).of(plain))
        assert f"{tmp_path}/old/net.py" in unpacked.snapshot.files
        assert unpacked.relocate(plain)["baseline"]["sections"]["model"]["target"].startswith(str(unpacked.top))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("variants=[model.num_classes]", "does not sweep"),
        ("variants=[model.dept] model.depth=18,34", "model.depth"),
        ("variants=[batch_size] batch_size=1,2", "baseline.batch_size"),
        ("variants=[precision] precision=fp32,bf16", "a setting already"),
        ("variants=[seed] seed=1,2", "cannot be a variant"),
        ("+baseline.sections.seed=1", "filled in"),
    ],
)
@pytest.mark.quick
def test_a_key_that_cannot_be_one_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_sweep(overrides.split())
