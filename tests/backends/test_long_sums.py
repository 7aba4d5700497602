import pytest
import torch

from tests.harness import exported, needs
from tests.in_process import built


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(name, "onnxscript")) for name in ("onnxruntime", "openvino")]
)
@pytest.mark.slow
def test_a_runtime_adds_up_millions_of_values_as_exactly_as_torch(name):
    model = exported("LongSums", "[batch,4,1500000]")
    eager, runtime = built("inference", *model), built("inference", *model, f"optimize={name}")
    with torch.no_grad():
        pairs = zip(runtime.forward(*eager.inputs), eager.eager_module.double()(eager.inputs[0].double()), strict=True)
        for ours, exact in pairs:
            assert ours.shape == exact.shape and (ours - exact).norm() < 1e-6 * exact.norm()
