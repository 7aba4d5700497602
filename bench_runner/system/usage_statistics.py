"""ONNX Runtime, OpenVINO and NNCF send usage statistics from the moment they are imported, unless told not to."""

import os
import sys


def switch_off_usage_statistics() -> None:
    """For this process and those that it starts. Call it before they are imported."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
    # Older releases of this package know no such variable. Without it, OpenVINO and NNCF use a stub.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
