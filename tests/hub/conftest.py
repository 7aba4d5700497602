import pytest

from bench_runner.specs.models import HfModel
from bench_runner.supervisor.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    """With transformers loaded once, as a command's own fork server has it."""
    with WorkerPool(HfModel.needs) as pool:
        yield pool
