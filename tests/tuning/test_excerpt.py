import math

import pytest

from bench_runner.tuning.excerpt import Tiling, fair_length_s

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("chunk_s", [0.5, 3, 7.8, 10])
@pytest.mark.parametrize(("overlap", "batch_size"), [(0.25, 1), (0.1, 1), (0, 1), (0.25, 4)])
def test_an_excerpt_compares_two_tilings_as_the_whole_song_does(chunk_s, overlap, batch_size):
    def ratio(length_s):
        users_chunks, other_chunks = (
            len(range(0, round(1000 * (length_s + 0.2)), int(1000 * chunk_s * (1 - x)))) for x in (0.25, overlap)
        )
        return users_chunks / (math.ceil(other_chunks / batch_size) * batch_size)

    length_s = fair_length_s(240, [Tiling(chunk_s, 0.25, 1, True), Tiling(chunk_s, overlap, batch_size, True)])
    assert length_s < 100 and ratio(length_s) == pytest.approx(ratio(24_000), rel=0.04)
