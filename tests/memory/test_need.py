"""What counts against a limit, and the search for the largest size within it."""

import math

import pytest

from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.memory.need import memory_needed

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("start", [1, 5, 100])
def test_the_search_is_exact_and_logarithmic(start):
    for answer in range(102):
        tried = []
        largest = largest_that_fits(lambda size: tried.append(size) or size <= answer, start, 1, 100)  # noqa: B023
        assert largest == (min(answer, 100) or None) and len(set(tried)) == len(tried) <= 2 * math.log2(100) + 1


def test_in_a_container_the_weights_of_an_aot_package_count():
    """There NVML does not give the context, which would hold them."""
    plain = {"device": "cuda:0", "peak_memory_bytes": 9, "reserved_memory_bytes": 2**20, "context_memory_bytes": None}
    assert memory_needed(plain | {"unseen_memory_bytes": 2**32}) - memory_needed(plain) == 2**32
