import importlib.util

import pytest

from bench_runner.run.workers.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    """With the separators loaded once. Importing the roformers would take each worker seconds."""
    modules = ("msst.utils.settings", "msst.models.bs_roformer", "demucs.htdemucs")
    with WorkerPool([name for name in modules if importlib.util.find_spec(name.partition(".")[0])]) as pool:
        yield pool
