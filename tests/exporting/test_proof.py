"""What an export's proof makes of its workers' replies, and how its claim counts the preparation."""

from pathlib import Path

import pytest
import torch

from bench_runner.exporting.observations import APPLY, NUMPY, Observations
from bench_runner.exporting.preparation import preparation_share, with_preparation
from bench_runner.exporting.proof import ExportProof
from bench_runner.exporting.synthetic_samples import drawn, outlined
from tests.fake_workers import scripted_pool
from tests.harness import VERIFIED, config_of, known

pytestmark = pytest.mark.quick
OTHER_SIZE = "result for another size, [3, 4]"
AWKWARD = "result for zeros"
SAMPLE = "result for the folder's sample 1"


def compared(error, further=()):
    findings = {"output": {"kind": "output", "error": error, "count": 9, "obstacle": None}}
    findings |= {
        name: findings["output"] | {"kind": "awkward", "error": found} for name, found in dict(further).items()
    }
    return {"findings": findings, "columns": {"relative_error": error, "cosine_similarity": 1.0}}


def proven(precision, first, against_itself=0.0, ways=(), edges=(), **options):
    """`first` is the export's comparison. Any later one is that of the reference with itself."""
    further = dict.fromkeys(first["findings"].keys() - {"output"}, against_itself)
    pool = scripted_pool(reference=None, check=[first, *[compared(against_itself, further)] * 3])
    config = config_of(*VERIFIED, *known("Scales"), "suite=inference", f"precision={precision}")
    with ExportProof(config, "inference", Path("export"), pool.context(), False, False) as proof:
        Observations(errors=dict(ways), range_errors=dict(edges)).save(proof._notes)
        return proof.verify(**options)


@pytest.mark.parametrize(
    ("precision", "first", "against_itself", "is_proven"),
    [
        ("bf16", compared(0.01, {OTHER_SIZE: 0.01, AWKWARD: 0.01}), 0.0, True),
        ("bf16", compared(0.1), 0.0, False),
        ("bf16", compared(0.1), 0.1, False),
        ("bf16", compared(0.01, {OTHER_SIZE: 0.1}), 0.0, False),
        ("bf16", compared(0.01, {AWKWARD: 0.1}), 0.0, False),
        ("int8_dynamic", compared(0.01, {AWKWARD: 0.1}), 0.0, True),
        ("int8_dynamic", compared(0.01, {AWKWARD: 0.5}), 0.0, False),
    ],
)
def test_an_export_must_be_right_and_stable_at_its_own_size_and_at_others(precision, first, against_itself, is_proven):
    found = proven(precision, first, against_itself)
    assert (found.problem is None) == is_proven
    assert found.columns == first["columns"]


@pytest.mark.parametrize(("precision", "rounding", "fault"), [("fp32", 3e-4, 3e-3), ("int8_dynamic", 0.4, 0.9)])
def test_an_edge_may_be_as_far_off_as_when_its_range_was_proven(precision, rounding, fault):
    assert proven(precision, compared(1e-6), edges={"the edge [1, 1]": rounding}).problem is None
    assert "the edge [1, 1]" in proven(precision, compared(1e-6), edges={"the edge [1, 1]": fault}).problem


@pytest.mark.parametrize("way", [APPLY, NUMPY])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("int8_dynamic", 0.05)])
def test_each_way_must_give_what_load_does(way, precision, error):
    assert proven(precision, compared(1e-6), ways={way: 1e-6}).problem is None
    assert way in proven(precision, compared(1e-6), ways={way: error}).problem


def test_synthetic_samples_are_held_to_their_own_error_and_not_to_the_limits():
    found = proven("int8_dynamic", compared(0.01, {SAMPLE: 0.4}), adds_own_samples=True)
    assert (found.problem, found.synthetic_error) == (None, 0.4)
    assert proven("int8_dynamic", compared(0.4), usual_error=0.4).problem is None
    assert proven("int8_dynamic", compared(0.4), usual_error=0.1).problem


def test_the_preparation_counts_on_both_sides():
    speed = {"speedup": 4.0, "speedup_low": 2.0, "speedup_high": None, "time_s": 2.0, "baseline_time_s": 8.0}
    claim = with_preparation(speed, share=0.125)
    assert (claim["time_s"], claim["baseline_time_s"], claim["preparation_s"]) == (3, 9, 1)
    assert (claim["speedup"], claim["speedup_low"], claim["speedup_high"], claim["model_speedup"]) == (3, 1.8, None, 4)
    assert preparation_share(claim) == 0.125
    assert with_preparation(speed, preparation_share(speed)) == speed


def test_a_synthetic_call_keeps_masks_and_lengths_and_no_values():
    lengths = torch.tensor([40, 7, 12])
    mask = torch.arange(40) < lengths[:, None]
    pixel_mask = torch.zeros(2, 5, 6, dtype=torch.int64)
    pixel_mask[0, :3] = pixel_mask[1, :, :4] = 1
    kept = [lengths, mask.long(), ~mask, mask.flip(1).float(), torch.where(mask, 0.0, -1e9), pixel_mask, 0 * pixel_mask]
    private = [torch.randint(100, 900, (3, 40)), torch.rand(3, 40), torch.tensor([3, 1, 2])]
    call = drawn(outlined([*kept, *private]))
    torch.testing.assert_close(call[: len(kept)], tuple(kept), rtol=0, atol=0)
    for synthetic, real in zip(call[len(kept) :], private, strict=True):
        assert (synthetic.shape, synthetic.dtype) == (real.shape, real.dtype)
        assert real.min() <= synthetic.min() <= synthetic.max() <= real.max() and not torch.equal(synthetic, real)
