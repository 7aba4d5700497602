import pytest

from bench_runner.run.slurm import follow
from tests.slurm.jobs import write_model


@pytest.fixture(autouse=True)
def model_file(in_empty_folder):
    write_model()


@pytest.fixture(autouse=True)
def eager_following(monkeypatch):
    """Commands in this process need not spare the test cluster, and so learn at once that a job has ended."""
    monkeypatch.setattr(follow, "LOOK_S", 0.2)
    monkeypatch.setattr(follow, "FIRST_POLL_S", 1.0)
    monkeypatch.setattr(follow, "LONGEST_POLL_S", 1.0)
