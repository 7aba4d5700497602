"""Exports a generated model as a user would, and compares the folder with eager PyTorch on awkward inputs."""

import json
from pathlib import Path

import pytest

from tests.exporting.folders import BRIEFLY, alone
from tests.exporting.generated import BATCH
from tests.harness import ROOT, VERIFIED, needs

GENERATED = ROOT / "tests/exporting/generated.py"
each_mode = pytest.mark.parametrize(
    "mode",
    ["jit", "aot", *(pytest.param(name, marks=needs(name, "onnxscript")) for name in ("onnxruntime", "openvino"))],
)


def differences(sweep, cli, mode, blocks, seeds, out="out"):
    """The counts and the silent differences, or the row's status if the mode refuses the model."""
    model = ["model=custom", f"model.target={GENERATED}:Generated", f"model.example={GENERATED}:example"]
    model += [f"+model.kwargs.blocks=[{','.join(blocks)}]", f"batch_size={BATCH}"]
    (row,) = sweep(*model, "suite=inference", f"optimize={mode}", base=VERIFIED)
    if row["status"] in ("unsupported", "mismatch"):
        return {"refused": f"{blocks}: {row['status']}: {row['error']}"}
    assert row["status"] == "ok", row["error"]
    cli("export", row["signature"], "--out", out, *BRIEFLY)
    code = f"""
        import json, runpy
        warnings.filterwarnings("ignore", ".*no speed-up")
        found = runpy.run_path({str(GENERATED)!r})["compare"](model.load(), {blocks!r}, {seeds!r})
        open("found.json", "w").write(json.dumps(found))
    """
    alone(code, out)
    return json.loads(Path("found.json").read_text())
