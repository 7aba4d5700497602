import pytest

from bench_runner.core import units

pytestmark = pytest.mark.quick


def test_sizes_and_durations():
    assert [units.parse_size(text) for text in ("8GiB", "8G", "8 gb", "0.5KiB")] == [2**33, 2**33, 8 * 10**9, 512]
    assert [units.parse_seconds(text) for text in ("50ms", "2s", "7us")] == pytest.approx([0.05, 2, 7e-6])
    for text in ("8", "GiB", "0GiB", "-1GiB"):
        with pytest.raises(ValueError, match=text):
            units.parse_size(text)
