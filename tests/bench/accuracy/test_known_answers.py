import pytest

from tests.harness import known

pytestmark = pytest.mark.benchmark


def test_20_ms_reads_as_20_ms(sweep):
    inference, train = sweep(*known("Sleeps"), base=["device=cpu"])
    print(f"\n20 ms reads as {inference['time_s'] * 1e3:.3f} ms, and {train['forward_s'] * 1e3:.3f} ms with a loss")
    assert (inference["time_s"], train["forward_s"]) == pytest.approx((0.02, 0.02), rel=0.02)


def test_the_profile_reads_20_ms_as_20_ms(sweep):
    (row,) = sweep(*known("Sleeps"), "suite=inference", "profile=true")
    assert row["top_modules"][0]["time_s"] == pytest.approx(0.02, rel=0.1)
