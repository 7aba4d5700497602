import pytest

from tests.slurm.jobs import write_model


@pytest.fixture(autouse=True)
def model_file(in_empty_folder):
    write_model()
