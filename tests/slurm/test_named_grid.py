from pathlib import Path

import pytest

import bench_runner
from tests.slurm.jobs import NET, job_ids, parquet

pytestmark = pytest.mark.slurm


def test_a_grid_that_is_edited_while_queued_measures_each_point_once(cluster, store):
    def run(*sizes, wait):
        points = ({"batch_size": size} for size in sizes)
        return bench_runner.sweep(points, *NET, "launcher=slurm", f"launcher.wait={wait}", name="sizes")

    with cluster.paused():
        first = run(1, 2, wait=False)
        assert first.empty and bench_runner.prune(yes=True)["removable"] == []
        second = run(3, 2, wait=False)
        assert second.attrs["left"] == first.attrs["new"][:1] and len(second.attrs["new"]) == 1
    table = run(3, 2, wait=True)
    assert table.attrs["new"] == [] and list(table.batch_size) == [3, 2] and set(table.status) == {"ok"}
    assert table.slurm_job_id[0] in job_ids(store, 1) and table.slurm_job_id[1] in job_ids(store, 0)
    cluster.wait_until_empty()
    assert list(parquet(store).batch_size) == [2, 3]

    assert bench_runner.prune(yes=True)["kinds"]["snapshots"]["removable_files"] == 0
    assert not [*Path("outputs").rglob("*.log"), *Path("outputs").rglob("*_log.*")]
    assert bench_runner.load("sizes").equals(table)
