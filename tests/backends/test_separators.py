import pytest

from tests import separators
from tests.harness import VERIFIED, column, needs, needs_shared_data

pytestmark = [pytest.mark.slow, needs("onnxruntime", "openvino", "onnxscript", "demucs")]
FROM_MSST = [needs("msst"), needs_shared_data]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "Demucs" in name else FROM_MSST) for name in separators.NAMES]
)
def test_it_runs_unedited(sweep, warm_compiler, name):
    """fp32's tolerance is given in dB, which spares a second comparison and its export."""
    # Compiling takes half a minute. `make bench-runtimes` does it for all six.
    names = ["onnxruntime", "openvino", *["aot"] * (name in ("HTDemucs", "BS-RoFormer"))]
    modes = [f"optimize={','.join(names)}", "suite=inference", "verify.min_snr_db=80"]
    if name == "HTDemucs":  # With a checkpoint, it would pad each chunk to ten seconds.
        modes.append("+model.kwargs.use_train_segment=false")
    rows = sweep(*separators.with_made_up_weights(separators.narrow(name)), *modes, base=VERIFIED)
    assert column(rows, "status") == ["ok"] * len(names), column(rows, "error")
    assert all(row["relative_error"] < 1e-4 for row in rows), column(rows, "warnings")
    assert (
        "aten.stft" in rows[0]["torch_operators"] and column(rows, "export_reused") == [False, True, True][: len(names)]
    )
