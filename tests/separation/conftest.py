import importlib.util

import pytest

from bench_runner.run.workers.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    """With MSST and demucs loaded once, as a command's own fork server has them."""
    modules = ("msst.utils.settings", "demucs.htdemucs")
    with WorkerPool([name for name in modules if importlib.util.find_spec(name.partition(".")[0])]) as pool:
        yield pool
