import pandas
import pytest

from bench_runner.timing.verdict import Ratio
from tests.harness import COMPARED, clocked, column

MIB = 2**20


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [
        (Ratio(1.03, 1.01, 1.05), "slower"),
        (Ratio(0.97, 0.95, 0.99), "faster"),
        (Ratio(1.004, 1.003, 1.005), "same"),
        (Ratio(1.0, 0.99, 1.01), "same"),
        (Ratio(1.0, 0.97, 1.01), "inconclusive"),
        (Ratio(2.0), "inconclusive"),
    ],
)
@pytest.mark.quick
def test_verdicts(ratio, verdict):
    assert ratio.verdict == verdict


def test_an_unlisted_baseline_is_paired_but_adds_no_row(cli):
    out = cli(
        *COMPARED,
        *clocked("SlowInFp32", mib=8, seconds=0.005),
        "suite=inference",
        "precision=fp16",
        "timing.processes=5",
    ).out
    (row,) = pandas.read_parquet("outputs/results.parquet").itertuples()
    assert 1 < row.speedup_low < row.speedup < row.speedup_high and (row.verdict, row.paired, row.pairs) == (
        "faster",
        True,
        5,
    )
    assert (row.speedup, row.improvement_percent) == pytest.approx((3, 66.67), rel=1e-3)
    assert (row.time_s, row.baseline_time_s) == pytest.approx((0.005, 0.015), rel=1e-3)
    assert row.memory_saved_bytes == pytest.approx(4 * MIB, rel=0.001)
    counts = pandas.read_parquet("outputs/samples.parquet").stage.value_counts()
    assert counts["paired"] == counts["paired_baseline"] == 30
    assert "Use precision=fp16 optimize=default." in out and "on noise and the factory's weights" in out
    assert f"bench-runner reproduce {row.signature}" in out and "model = model.eval().half()" in out


def test_another_baseline(sweep):
    fp32, fp16 = sweep(
        *clocked("SlowInFp32"), "suite=inference", "precision=fp32,fp16", "baseline.precision=fp16", base=COMPARED
    )
    assert fp32["speedup"] == pytest.approx(1 / 3, rel=1e-3)
    assert (fp16["is_baseline"], fp16["speedup"], fp16["verification"]) == (True, None, "passed")


def test_the_default_is_recommended_when_nothing_beats_it(cli):
    out = cli(*COMPARED, *clocked("SlowInFp32", factor=0.2), "suite=inference", "precision=fp16").out
    assert "The default is as good as any" in out and "precision=fp32 optimize=default cudnn_benchmark=false" in out


def test_a_baseline_that_does_not_fit_is_said_so_and_the_row_is_verified_smaller(cli):
    model = clocked("SlowInFp32", mib=1, fits_up_to_mib=5)
    out = cli("-m", *COMPARED, *model, "suite=inference", "batch_size=8", "precision=fp32,fp16").out
    table = pandas.read_parquet("outputs/results.parquet")
    assert table.status.tolist() == ["oom", "ok"] and table.speedup.isna().all()
    assert (table.baseline_status[1], table.verification[1], table.verified_batch_size[1]) == ("oom", "passed", 4)
    assert "Use precision=fp16" in out and "The baseline does not fit in memory" in out and "at batch 4" in out


def test_workers_that_cannot_share_the_device_alternate_whole(sweep):
    rows = sweep(*clocked("NeedsTheDeviceAlone"), "suite=inference", "precision=fp16", base=COMPARED)
    assert column(rows, "paired") == [False] and "busy or unavailable" in rows[0]["warnings"]
    assert rows[0]["speedup"] == pytest.approx(3, rel=1e-3)
