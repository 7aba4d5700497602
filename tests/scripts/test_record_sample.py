"""The sample of a module's calls stands for its whole run."""

import random
from collections import Counter

import pytest
import torch

from bench_runner.core.limits import MAX_REPLAYED_CALLS
from bench_runner.scripts.recording.inside.pool import CallPool
from bench_runner.scripts.recording.sampling import sample_of_run

pytestmark = pytest.mark.quick


def pool_of(calls, most_kept=10_000):
    """Returns the pool of calls that are each given as a length and a value."""
    pool = CallPool()
    for length, value in calls:
        pool.add([torch.full((1, length), value)])
        if len(pool.calls.kept) > most_kept:
            assert pool.drop_one()
    return pool


def sampled(pool, is_training=False, was_stopped=False):
    sample = sample_of_run(pool.standing_for_run(is_training, was_stopped), [0])
    return [(call.size, int(call.tensors[0][0, 0]), call.is_timed) for call in sample.calls]


def test_a_short_run_is_kept_whole_with_its_repeats():
    calls = [(9, 0), (2, 1), (2, 1), (5, 2)]
    assert sampled(pool_of(calls)) == [(*call, True) for call in calls]


def test_a_run_that_is_sorted_by_length_keeps_its_shares_and_its_ends():
    lengths = [500] + [100] * 300 + [30] * 900 + [10] * 1800 + [1]
    pool = pool_of(((length, value) for value, length in enumerate(lengths)), most_kept=20)
    sample = sampled(pool)
    timed = Counter(length for length, _, is_timed in sample if is_timed)
    assert timed.total() == MAX_REPLAYED_CALLS and len(pool.calls.kept) == 20
    shares = {length: count / timed.total() for length, count in timed.items()}
    assert shares == pytest.approx({100: 0.1, 30: 0.3, 10: 0.6}, abs=0.002)
    assert {length for length, _, is_timed in sample if not is_timed} == {1, 500}


def test_the_order_of_threads_changes_no_sample():
    calls = [(1 + value % 7, value) for value in range(1500)]
    shuffled = random.Random(0).sample(calls, len(calls))
    assert sorted(sampled(pool_of(calls))) == sorted(sampled(pool_of(shuffled)))


def test_a_stopped_script_gives_the_same_sample_if_it_gets_a_little_further():
    calls = [(4, value) for value in range(60)]
    assert sampled(pool_of(calls[:40]), was_stopped=True) == sampled(pool_of(calls), was_stopped=True)
    assert len(sampled(pool_of(calls), is_training=True)) == 4
    assert max(sampled(pool_of([*calls, (8, 0)]), is_training=True)) == (8, 0, True)
    assert max(sampled(pool_of([*calls, (8, 0)]), was_stopped=True)) == (8, 0, True)
