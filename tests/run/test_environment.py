import pytest
import torch

from bench_runner.run.workers.environment import describe_environment


@pytest.mark.quick
def test_a_cudnn_that_does_not_load_is_null(monkeypatch):
    def version():
        raise RuntimeError("cuDNN version 91100 is not compatible with devices with SM < 7.5.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", version)
    described = describe_environment()
    assert (described["cudnn_version"], described["torch_version"]) == (None, torch.__version__)
