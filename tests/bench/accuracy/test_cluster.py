import time

import pytest

from tests.slurm.jobs import DETACHED, assert_complete, write_model

pytestmark = [pytest.mark.benchmark, pytest.mark.slurm]


def test_a_thousand_experiments(start, store, cluster):
    write_model()
    began = time.monotonic()
    assert start(*DETACHED, "seed=range(1000)").wait() == 0
    returned_s = time.monotonic() - began
    cluster.wait_until_empty(1800)
    print(f"\nreturned after {returned_s:.1f} s, and all jobs had ended after {time.monotonic() - began:.0f} s")
    assert_complete(store, 1000)
    assert returned_s <= 10
