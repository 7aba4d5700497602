"""What CUDA's libraries demand, as far as their CPU builds show it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench_runner.portable import needs as export_needs
from bench_runner.status import Unsupported
from tests.harness import needs


@needs("torchao")
@pytest.mark.slow
def test_int8_on_a_gpu_leaves_out_the_layers_that_torchao_would_not_multiply_in_int8():
    from bench_runner.backends.int8.linear_layers import taken_by_cublas

    net, layers = nn.Sequential(nn.Linear(12, 16), nn.Linear(16, 8), nn.Linear(8, 10)), ["0", "1", "2"]
    assert taken_by_cublas(net, layers, (torch.ones(2, 9, 12),)) == ["1"]
    assert taken_by_cublas(net, layers, (torch.ones(2, 8, 12),)) == []


@needs("onnxruntime", "onnxscript")
@pytest.mark.slow
def test_a_cuda_provider_that_does_not_load_is_no_refused_operator(tmp_path):
    import onnxruntime

    from bench_runner.backends.onnxruntime.in_onnxruntime_cuda import OrtCudaSession

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs a build without that provider")
    torch.onnx.export(nn.Conv1d(1, 1, 1).eval(), (torch.ones(1, 1, 2),), file := tmp_path / "part.onnx")
    with pytest.raises(Unsupported, match=r"could not start its CUDAExecutionProvider.*same major release of CUDA"):
        OrtCudaSession(SimpleNamespace(file=file, inputs={}), "cuda:0", False, {"device_id": 0})


@needs("onnxscript")
@pytest.mark.slow
def test_a_convolution_in_bf16_is_written_in_an_opset_that_has_it(tmp_path):
    import onnx

    from bench_runner.backends.graph.cutting import Cutter
    from bench_runner.backends.runtime.onnx_files import write_model

    program = torch.export.export(nn.Conv2d(3, 4, 3).bfloat16(), (torch.ones(1, 3, 8, 8).bfloat16(),))
    write_model(Cutter(program).cut([]), tmp_path)
    (file,) = tmp_path.glob("*.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert "Conv" in [node.op_type for node in onnx.load(file).graph.node]


@pytest.mark.quick
def test_an_engine_needs_the_very_release_of_tensorrt(monkeypatch):
    monkeypatch.setattr(export_needs, "release_of", lambda _: "10.8.0.43")
    export_needs.packages(exactly={"tensorrt": "10.8.0.43", "other": "10.8.1"})
    with pytest.raises(export_needs.Unsupported, match=r"needs tensorrt 10\.8\.1\.2"):
        export_needs.packages(exactly={"tensorrt": "10.8.1.2"})
