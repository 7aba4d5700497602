"""TensorRT, ONNX Runtime's CUDA provider, torchao, regional compiles and exports, each against a known answer."""

from importlib import metadata

import pytest
import torch

from tests.handover.folders import BRIEFLY, alone
from tests.harness import ROOT, column, convnet, exported, needs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

HAS_PROVIDER = any(metadata.distributions(name="onnxruntime-gpu"))
TENSORRT = pytest.param("tensorrt", marks=needs("tensorrt", "onnxscript"))
CUDA_PROVIDER = pytest.param("onnxruntime", marks=pytest.mark.skipif(not HAS_PROVIDER, reason="needs onnxruntime-gpu"))
each_runtime = pytest.mark.parametrize("mode", [TENSORRT, CUDA_PROVIDER])
CONVNET = [*convnet(width=64), "chunk_size=64", "batch_size=8", "suite=inference"]
VECTORS = ["data=custom", f"data.target={ROOT}/tests/exported_models.py:vectors", "batch_size=32"]
ALONE, MIB = ["baseline.enabled=false"], 2**20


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


@pytest.mark.parametrize("mode", ["channels_last", "compile_reduce_overhead", TENSORRT, CUDA_PROVIDER])
def test_an_export_runs_alone_and_keeps_its_earlier_outputs(run, cli, mode):
    (row,) = run(*CONVNET, f"optimize={mode}", "precision=fp16", *ALONE)
    cli("export", row["signature"], "--out", "out", *BRIEFLY)
    alone("""
        net, plain, inputs = model.load(), original(), [torch.randn(size, 3, 64, 64) for size in (8, 8, 19)]
        for x, y in zip(inputs, list(map(net, inputs))):
            assert 1e-5 < error(y, plain(x.cuda())) < 1e-2
    """)
