"""Which optimization profiles TensorRT gets for a workload."""

from itertools import product

import pytest

from bench_runner.backends.tensorrt.profiles import Profile, profiles_for
from bench_runner.portable.shapes import ShapeRange

pytestmark = pytest.mark.quick
TEXTS = ShapeRange((("batch", "length"),), {"batch": (1, 48), "length": (1, 300)})


def calls(*shapes):
    return [[shape] for shape in shapes]


def holds(profile, **sizes):
    return all(profile.least[name] <= size <= profile.most[name] for name, size in sizes.items())


def test_like_calls_get_one_profile_for_the_whole_range_with_the_median_call_as_typical():
    profiles = profiles_for(TEXTS, calls((4, 60), (4, 30), (4, 100), (4, 40), (4, 50)))
    assert profiles == [Profile({"batch": 1, "length": 1}, {"batch": 4, "length": 50}, {"batch": 48, "length": 300})]


def test_single_queries_and_large_batches_get_their_own():
    queries, batches = profiles_for(TEXTS, calls((1, 20), (1, 24), (1, 30), (32, 60), (32, 80), (32, 90)))
    assert (queries.typical, batches.typical) == ({"batch": 1, "length": 24}, {"batch": 32, "length": 80})
    assert (queries.most["batch"], batches.least["batch"]) == (5, 6)


def test_each_size_of_a_wide_range_lies_in_exactly_one_of_a_few_profiles():
    profiles = profiles_for(TEXTS, calls(*product((1, 2, 8, 32), (3, 10, 40, 200))))
    assert len(profiles) == 4 and all(holds(profile, **profile.typical) for profile in profiles)
    for batch, length in product(range(1, 49), range(1, 301)):
        assert sum(holds(profile, batch=batch, length=length) for profile in profiles) == 1


def test_the_limits_are_sizes_that_the_graph_allows_and_other_calls_play_no_part():
    pictures = ShapeRange(((1, 3, "side", "side"),), {"side": (1, 1000)}, ("side % 32 == 0",))
    small, large = profiles_for(pictures, calls((1, 3, 64, 64), (1, 3, 640, 640), (1, 3, 4096, 4096), (1, 3, 50, 50)))
    assert [profile.limits_of(["side"]) for profile in (small, large)] == [
        [(32,), (64,), (192,)],
        [(224,), (640,), (992,)],
    ]


def test_a_later_parts_input_follows_from_the_sizes():
    profile = Profile({"length": 1}, {"length": 50}, {"length": 300})
    assert profile.limits_of([8, "(length + 3) // 4", "512 - length"]) == [(8, 1, 212), (8, 13, 462), (8, 75, 511)]
