import pytest

from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.run.workers.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    """With transformers loaded once, as a command's own fork server has it."""
    with WorkerPool(HfModel.needs) as pool:
        yield pool
