import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from bench_runner.backends.compile import mode as compile_mode
from bench_runner.config.precision import Precision
from bench_runner.devices.switches import read_switches
from bench_runner.measure.session import Session
from bench_runner.run.workers.fork_server import _nvml_answering_for_cuda
from bench_runner.status import Unsupported
from tests import fake_gpu
from tests.fake_gpu import MIB
from tests.harness import experiment

pytestmark = pytest.mark.quick


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(fake_gpu, "CUDA", fake_gpu.FakeCuda())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with torch.enable_grad():
        yield fake_gpu.CUDA
    fake_gpu.FakeCuda().device(0).set_up(Precision(), cudnn_benchmark=False)


def session_and_request(cuda, benchmark, index=0):
    model = ["model=custom", "model.target=tests.fake_gpu:Launches", "model.input=[batch,4]"]
    config = experiment(*model, f"+model.kwargs.index={index}").plain
    request = {"config": config, "benchmark": benchmark, "device": f"cuda:{index}", "cache_dir": "cache"}
    return Session(lambda name: cuda.device(int(name[-1]))), request


@pytest.mark.parametrize("count", [1, 2, 100])
def test_a_step_lasts_until_the_device_has_finished(cuda, count):
    session, request = session_and_request(cuda, "inference")
    session.prepare(request)
    cuda.launch(0, 5.0)  # earlier work, which is not the step's
    assert session.sample(count)["seconds"] == {"step": pytest.approx([0.02] * count)}


@pytest.mark.parametrize("count", [1, 2, 100])
def test_forward_and_backward_each_get_their_own_device_time(cuda, count):
    session, request = session_and_request(cuda, "train")
    session.prepare(request)
    seconds = session.sample(count)["seconds"]
    for stage, expected in {"step": 0.04, "forward": 0.02, "backward": 0.02, "optimizer": 0}.items():
        assert seconds[stage] == pytest.approx([expected] * count)


def test_events_waits_and_memory_all_use_the_chosen_device(cuda):
    session, request = session_and_request(cuda, "train", index=1)
    memory = session.memory(request)["columns"]
    assert session.sample(1)["seconds"]["backward"] == pytest.approx([0.02])
    assert (cuda.touched, cuda.current) == ({1}, 1)
    assert memory["peak_memory_bytes"] == 64 * MIB + 1000  # with the weights, without the first step's spike
    assert memory["step_memory_bytes"] == 64 * MIB
    assert memory["reserved_memory_bytes"] == 66 * MIB  # at its peak
    assert (cuda.memory_allocated(1), cuda.memory_reserved(1)) == (1000, 10 * MIB)  # which no column may be


def let_nvml_list(monkeypatch, pid, used_bytes):
    """Makes NVML say that a process holds so much of card 1."""
    processes = {"GPU-0000-1": [SimpleNamespace(pid=pid, usedGpuMemory=used_bytes)]}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes.get)


@pytest.mark.parametrize(("listed_pid", "expected"), [(os.getpid(), 500 * MIB), (1, None)], ids=["ours", "anothers"])
def test_context_memory_is_ours_alone_or_null(cuda, monkeypatch, listed_pid, expected):
    let_nvml_list(monkeypatch, listed_pid, 510 * MIB)  # The allocator has 10 MiB now, and had 66 MiB at its peak.
    session, request = session_and_request(cuda, "inference", index=1)
    assert session.memory(request)["columns"]["context_memory_bytes"] == expected


def test_a_memory_limit_leaves_room_for_the_context_that_nvml_tells_of(cuda, monkeypatch):
    cuda.allocate_briefly(1, 256 * MIB)
    cuda.empty_cache()
    cuda.allocate(1, 9 * MIB)  # which reserves 10 MiB
    let_nvml_list(monkeypatch, os.getpid(), (512 + 10) * MIB)
    shares = {}
    cuda.set_per_process_memory_fraction = lambda share, index: shares.update({index: share})
    cuda.device(1).limit_memory((512 + 2048) * MIB)
    assert shares == {1: 0.25}


def test_a_runtimes_memory_is_torchs_peak_and_what_dropping_it_frees(cuda, monkeypatch):
    runtime_bytes = 300 * MIB
    other_programs_bytes = 1024 * MIB
    cuda.outside[1] = runtime_bytes + other_programs_bytes
    cuda.allocate(1, 1000)
    let_nvml_list(monkeypatch, os.getpid(), 500 * MIB + runtime_bytes + 2 * MIB)

    def step():
        cuda.allocate_briefly(1, 5 * MIB)
        cuda.empty_cache()

    def drop():
        cuda.outside[1] = other_programs_bytes
        cuda.allocate(1, -1000)
        cuda.empty_cache()  # What torch gives back is not the runtime's.

    watch = cuda.device(1).watch_from_outside(step, drop)
    assert (watch.peak_bytes, cuda.touched) == (runtime_bytes + 5 * MIB + 1000, {1})
    assert watch.reserved_bytes == runtime_bytes + 6 * MIB
    assert watch.context_bytes == 500 * MIB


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


@pytest.mark.parametrize(
    "spelling",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_strict_fp32_undoes_every_way_of_allowing_tf32(cuda, spelling):
    exec(spelling)
    cuda.device(0).set_up(Precision(tf32=False), cudnn_benchmark=False)
    switches = read_switches("cuda") | read_switches("cpu")
    assert {value for name, value in switches.items() if "fp32" in name} == {"ieee"}
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_a_full_queue_hides_the_wait_that_a_steps_latency_includes(cuda, monkeypatch):
    def synchronize_slowly(index=None):
        waits = cuda.busy_until[0] > cuda.now
        fake_gpu.FakeCuda.synchronize(cuda, index)
        if waits:
            cuda.now += 0.01

    monkeypatch.setattr(cuda, "synchronize", synchronize_slowly)
    session, request = session_and_request(cuda, "inference")
    session.prepare(request)
    assert session.sample(1)["seconds"]["step"] == pytest.approx([0.03])
    assert session.time_with_full_queue(0.03) == pytest.approx(0.02, rel=0.05)


def test_a_card_is_crowded_when_little_is_free_or_an_allocation_has_failed(cuda, monkeypatch):
    device = cuda.device(0)
    assert not device.is_crowded()
    cuda.allocate(0, 2**33 - 2**29)
    assert device.is_crowded()
    cuda.allocate(0, -(2**32))
    cuda.empty_cache()
    assert not device.is_crowded()
    monkeypatch.setattr(cuda, "memory_stats", lambda index: {"num_ooms": 1})
    assert device.is_crowded()


def test_a_graph_without_a_partition_counts_as_a_skipped_cuda_graph():
    from torch._dynamo.utils import counters
    from torch._inductor import output_code
    from torch._inductor.utils import BoxedBool

    compile_mode._count_skipped_partitions()
    graph = SimpleNamespace(
        cudagraph_info=SimpleNamespace(cudagraph_fail_reasons=[]), partition_maps=[], fx_kwargs={"is_backward": False},
        current_callable=print,
    )  # fmt: skip
    before = counters["inductor"]["cudagraph_skips"]
    output_code.cudagraph_partition_post_compile([], graph, BoxedBool(True), {}, None)
    assert counters["inductor"]["cudagraph_skips"] == before + 1


@pytest.mark.parametrize(("major", "hip", "has_tf32"), [(9, None, True), (7, None, False), (9, "6.4", False)])
def test_only_nvidias_cards_from_ampere_on_have_tf32(monkeypatch, major, hip, has_tf32):
    monkeypatch.setattr(torch.version, "hip", hip)
    device = fake_gpu.FakeCuda(major=major).device(0)
    assert device.has_tf32 is device.describe()["has_tf32"] is has_tf32
    if not has_tf32:
        with pytest.raises(Unsupported, match="TF32"):
            device.set_up(Precision(tf32=True), cudnn_benchmark=False)


def test_a_library_that_asks_for_the_capability_on_import_does_not_start_cuda(monkeypatch):
    for name, answer in {"Count": lambda: 2, "HandleByIndex": int, "CudaComputeCapability": lambda _: (9, 0)}.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)

    def ask_cuda(device):
        return "from CUDA"

    monkeypatch.setattr(torch.cuda, "get_device_capability", ask_cuda)
    with _nvml_answering_for_cuda():
        assert torch.cuda.get_device_capability() == (9, 0)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda card: (8 + card, 0))
        assert torch.cuda.get_device_capability() == "from CUDA"  # Which of them it means, only CUDA knows.
    assert torch.cuda.get_device_capability is ask_cuda
