"""ONNX Runtime, OpenVINO and NNCF send usage statistics from the moment they are imported, unless told not to."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OPT_OUTS = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}


def switch_off_usage_statistics() -> None:
    """Opts out for this process and those that it starts. Call it before the runtimes are imported."""
    os.environ.update(_OPT_OUTS)
    # Older releases of this package know no such variable. Without it, OpenVINO and NNCF use a stub.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


@contextmanager
def switched_off() -> Iterator[None]:
    """Opts out for the runtimes that are imported and started meanwhile. The environment is then put back."""
    was_imported = "openvino_telemetry" in sys.modules
    before = dict(os.environ)
    switch_off_usage_statistics()
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        if not was_imported:
            sys.modules.pop("openvino_telemetry", None)
