import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from bench_runner.experiment.config import Precision
from bench_runner.status import Unsupported
from bench_runner.worker.session import Session
from tests import fake_gpu
from tests.harness import experiment


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(fake_gpu, "CUDA", fake_gpu.FakeCuda())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with torch.enable_grad():
        yield fake_gpu.CUDA
    fake_gpu.FakeCuda().device(0).set_up(Precision(), cudnn_benchmark=False)


def session_and_request(cuda, benchmark, index=0):
    model = ["model=custom", "model.target=tests.fake_gpu:Launches", "model.input=[batch,4]"]
    config = experiment(*model, f"+model.kwargs.index={index}").config
    request = {"config": config, "benchmark": benchmark, "device": f"cuda:{index}", "cache_dir": "cache"}
    return Session(lambda name: cuda.device(int(name[-1]))), request


@pytest.mark.parametrize("count", [1, 2, 100])
def test_a_step_lasts_until_the_device_has_finished(cuda, count):
    session, request = session_and_request(cuda, "inference")
    session.prepare(**request)
    cuda.launch(0, 5.0)  # earlier work, which is not the step's
    assert session.sample(count)["seconds"] == {"step": pytest.approx([0.02] * count)}


@pytest.mark.parametrize("count", [1, 2, 100])
def test_forward_and_backward_each_get_their_own_device_time(cuda, count):
    session, request = session_and_request(cuda, "train")
    session.prepare(**request)
    seconds = session.sample(count)["seconds"]
    for stage, expected in {"step": 0.04, "forward": 0.02, "backward": 0.02, "optimizer": 0}.items():
        assert seconds[stage] == pytest.approx([expected] * count)


def test_events_waits_and_memory_all_use_the_chosen_device(cuda):
    session, request = session_and_request(cuda, "train", index=1)
    memory = session.memory(**request)["columns"]
    assert session.sample(1)["seconds"]["backward"] == pytest.approx([0.02])
    assert (cuda.touched, cuda.current) == ({1}, 1)
    assert memory["peak_memory_bytes"] == 64 * 2**20 + 1000  # with the weights, without the first step's spike
    assert memory["step_memory_bytes"] == 64 * 2**20
    assert memory["reserved_memory_bytes"] == 66 * 2**20 + 1000


@pytest.mark.parametrize(("listed_pid", "expected"), [(os.getpid(), 500 * 2**20), (1, None)])
def test_context_memory_is_ours_alone_or_null(cuda, monkeypatch, listed_pid, expected):
    processes = {"GPU-0000-1": [SimpleNamespace(pid=listed_pid, usedGpuMemory=566 * 2**20 + 1000)]}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes.get)
    session, request = session_and_request(cuda, "inference", index=1)
    assert session.memory(**request)["columns"]["context_memory_bytes"] == expected


@pytest.mark.parametrize(("tf32", "matmul", "conv"), [(None, False, True), (False, False, False), (True, True, True)])
def test_tf32_switches(cuda, tf32, matmul, conv):
    cuda.device(0).set_up(Precision(tf32=tf32), cudnn_benchmark=True)
    backends = torch.backends
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (matmul, conv)
    assert backends.cudnn.benchmark


@pytest.mark.parametrize("precision", [{"tf32": True}, {"autocast": "bf16"}, {"weights": "bf16"}])
def test_an_old_card_does_not_emulate(precision):
    with pytest.raises(Unsupported, match="Ampere"):
        fake_gpu.FakeCuda(major=7).device(0).set_up(Precision(**precision), cudnn_benchmark=False)
