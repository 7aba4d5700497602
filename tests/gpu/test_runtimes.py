"""TensorRT, ONNX Runtime's CUDA provider, int8 and regional compiles, each against a known answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.context import Context
from bench_runner.backends.workload import Call, Workload
from bench_runner.config.registry import MODES
from bench_runner.devices.cuda import Cuda
from tests.gpu.overrides import ALONE, CONVNET, CUDA_PROVIDER, TENSORRT
from tests.harness import ROOT, column, config_of, exported, needs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

each_runtime = pytest.mark.parametrize("mode", [TENSORRT, CUDA_PROVIDER])
VECTORS = ["data=custom", f"data.target={ROOT}/tests/exported_models.py:vectors", "batch_size=32"]
MIB = 2**20


@each_runtime
def test_it_is_paired_and_computes_in_the_type_that_was_asked_for(run, mode):
    strict, half = run(*CONVNET, f"optimize={mode}", "precision=fp32_strict,fp16")
    for row in (strict, half):
        assert row["verification"] in ("passed", "partial") and row["paired"], row["error"]
        assert row["provider"] == {"tensorrt": "TensorRT", "onnxruntime": "CUDAExecutionProvider"}[mode]
        assert 0 < row["runtime_share"] <= 1
    assert strict["compute_type"] == "fp32" and strict["relative_error"] < 1e-5
    assert half["compute_type"].startswith("fp16") and half["relative_error"] > 1e-5


@each_runtime
def test_it_keeps_its_place_between_torchs_kernels(run, mode):
    """The batch is large, so that a part which did not wait for the FFT would read it half done."""
    (row,) = run(*exported("Spectral"), "batch_size=1048576", f"optimize={mode}", "precision=fp32_strict", *ALONE)
    assert row["verification"] == "passed" and "aten.fft_rfft" in row["torch_operators"], row["error"]


@each_runtime
def test_memory_that_torch_does_not_see_is_measured(run, mode):
    """32 MiB of weights, and an activation of 1 GiB in the larger batch."""
    rows = run(*exported("Wide", "[batch,64]"), "batch_size=1,4096", f"optimize={mode}", "verify.enabled=false", *ALONE)
    assert column(rows, "memory_method") == ["driver"] * 2, column(rows, "error")
    small, large = (peak / MIB for peak in column(rows, "peak_memory_bytes"))
    assert 31 < small < 400 and 1000 < large - small < 2200


@pytest.mark.parametrize(
    ("mode", "precision"),
    [
        pytest.param("tensorrt", "int8", marks=needs("tensorrt", "onnxscript", "onnxruntime")),
        pytest.param("default", "int8", marks=needs("torchao")),
        pytest.param("compile", "int8_dynamic", marks=needs("torchao")),
    ],
)
def test_int8_keeps_the_sensitive_layer_in_float(run, mode, precision):
    (row,) = run(*exported("Outlier", "[batch,64]"), *VECTORS, f"optimize={mode}", f"precision={precision}", *ALONE)
    assert (row["status"], row["float_layers"]) == ("ok", ["layers.2"]), row["error"]
    assert row["layers_by_type"]["int8"] and row["relative_error"] > 1e-3


def test_repeated_blocks_are_compiled(run):
    (row,) = run(*exported("blocks"), "optimize=compile_regional", *ALONE)
    assert (row["verification"], row["compiled_blocks"]) == ("passed", {"Block": 5}), row["error"]


@pytest.mark.parametrize("mode", [CUDA_PROVIDER])
def test_a_convolution_in_bf16_runs_in_the_runtime(run, mode):
    (row,) = run(*CONVNET, f"optimize={mode}", "precision=bf16", *ALONE)
    assert row["status"] == "ok" and not any("conv" in name for name in row["torch_operators"] or ()), row["error"]


@pytest.mark.parametrize("mode", [TENSORRT])
def test_an_engine_that_is_too_large_for_the_card_is_out_of_memory(run, mode):
    """Its activation takes 1 TiB."""
    (row,) = run(
        *exported("Wide", "[batch,64]"), "batch_size=4194304", f"optimize={mode}", "verify.enabled=false", *ALONE
    )
    assert row["status"] == "oom", row["error"]


@each_runtime
def test_one_program_takes_many_sizes_from_several_threads(mode, tmp_path):
    cache = ArtifactCache(tmp_path, "test")
    backend = MODES.implementation(mode)(config_of(f"optimize={mode}", "precision=fp32_strict"), "cuda")
    backend.context = Context(Cuda(0), cache, cache, "code", None, lambda example: [], "")
    module = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()).cuda().eval().requires_grad_(False)
    workload = Workload([Call((torch.randn(rows, 8).cuda(),)) for rows in (2, 3, 400, 500)])
    program = backend.build(module, workload)
    inputs = [torch.randn(rows, 8).cuda() for rows in (2, 17, 31, 32, 333, 500) * 8]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(program, inputs))
    torch.testing.assert_close(results, [module(x) for x in inputs], atol=1e-4, rtol=1e-4)
