import json
import subprocess
import sys
import zipfile

import pytest
import torch

from bench_runner.core import extras
from tests.backends.test_cutting import line_of
from tests.harness import COMPARED, QUICK, ROOT, VERIFIED, column, convnet, exported, needs, separator

pytestmark = needs("onnxruntime", "openvino", "onnxscript")
BOTH = "optimize=onnxruntime,openvino"
MIB = 2**20


@pytest.mark.slow
def test_they_are_paired_verified_and_described_and_share_one_export(sweep):
    rows = sweep(*convnet(width=5), BOTH, "save_artifact=true", "timing.processes=2", base=COMPARED)
    assert column(rows, "status") == ["ok", "unsupported"] * 2, column(rows, "error")
    assert all("inference only" in row["error"] for row in rows[1::2])
    first, second = ran = rows[::2]
    assert column(ran, "provider") == ["CPUExecutionProvider", "CPU"]
    assert column(ran, "export_reused") == [False, True] and first["export_s"] == second["export_s"] > 0
    for row in ran:
        assert row["runtime_version"] == row["libraries"][row["optimize"]]
        assert (row["verification"], row["paired"], row["compute_type"]) == ("passed", True, "fp32")
        assert 0 < row["compile_s"] < row["export_s"] and 0 < row["runtime_share"] < 1
        assert (row["torch_operators"], row["memory_method"]) == (None, "resident")
        assert {"part_0.onnx", "glue.py"} < set(zipfile.ZipFile(row["artifact"]).namelist())


@pytest.mark.slow
def test_memory_that_torch_does_not_see_is_measured(sweep):
    rows = sweep(*exported("Wide", "[batch,64]"), "batch_size=1,256", "optimize=default,onnxruntime,openvino")
    small, large = ([row["peak_memory_bytes"] / MIB for row in own] for own in (rows[:3], rows[3:]))
    assert (small[0], large[0]) == pytest.approx((32, 96), abs=1)
    for side in (1, 2):  # A runtime may keep a second copy of the weights, or of an activation.
        assert 31 < small[side] < 72 and 60 < large[side] - small[side] < 140


@pytest.mark.slow
def test_the_method_for_runtimes_reads_eager_pytorch_as_the_allocator_does():
    code = """
import torch
from bench_runner.devices.cpu import Cpu
from tests.exported_models import Wide
torch.set_grad_enabled(False)
held = [Wide(), torch.ones(256, 64)]
held[0](held[1])
print(Cpu().watch_from_outside(lambda: held[0](held[1]), held.clear).peak_bytes)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) == pytest.approx(96 * MIB, rel=0.03)


@pytest.mark.parametrize("name", ["Spectral", "Nested", "Remembers"])
@pytest.mark.slow
def test_what_they_cannot_take_stays_in_torch(sweep, name):
    for row in sweep(*exported(name), "batch_size=3", BOTH, base=VERIFIED):
        assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"] or row["warnings"]
        assert bool(row["torch_operators"]) == (name != "Remembers")


@pytest.mark.slow
def test_an_operator_that_onnx_lacks_is_found_and_named(sweep):
    (row,) = sweep(*exported("Special"), "optimize=onnxruntime", base=VERIFIED)
    assert row["verification"] == "passed", row["error"]
    ((operator, line),) = row["torch_operators"].items()
    assert operator == "aten.special_bessel_j0" and line.endswith(line_of("SPECIAL"))


@pytest.mark.parametrize(
    ("name", "words"),
    [("Complex", ["aten.matmul", "COMPLEX"]), ("ThroughNumpy", ["numpy", "NUMPY"]), ("Branches", ["branch", "BRANCH"])],
)
@pytest.mark.slow
def test_a_model_that_cannot_run_there_names_its_line(sweep, name, words):
    (row,) = sweep(*exported(name), "optimize=openvino", "seed=3", base=VERIFIED)  # whose inputs take both branches
    if name == "Complex":
        assert row["status"] == "unsupported"
    else:
        assert (row["verification"], row["fast_parts"]) == ("passed", ["layer"]), row["error"]
    message = row["error"] or row["warnings"]
    assert words[0] in message and line_of(words[1]) in message


@pytest.mark.slow
def test_a_precision_is_computed_in_or_refused(sweep):
    rows = sweep(*convnet(), "suite=inference", BOTH, "precision=amp_bf16,fp16", base=VERIFIED)
    assert column(rows[:2], "status") == ["unsupported"] * 2 and "no bf16 kernels" in rows[0]["error"]
    for row, name in zip(rows[2:], ("bf16", "fp16"), strict=True):
        if row["status"] == "ok":
            assert row["compute_type"].startswith(name) and row["relative_error"] > 1e-5
        else:
            assert row["status"] == "unsupported" and name in row["error"]
    assert rows[2]["status"] == "ok" or not torch.cpu._is_avx512_bf16_supported()


@pytest.mark.slow
def test_tracks_and_validation(sweep, samples):
    track = [*exported("Smooths", "[batch,2,chunk]"), *separator()[-2:], "chunk_size=1000", "batch_size=2"]
    for row in sweep(*track, "suite=track", "suite.track.length=4321", BOTH, base=VERIFIED):
        assert (row["verification"], row["output_shape"]) == ("passed", [4, 2, 4321]), row["error"]
    data = ["data=image_folder", f"data.path={samples}/images", "data.workers=0", "batch_size=7"]
    rows = sweep(*convnet(classes=4), *data, "suite=validate", "optimize=default,onnxruntime,openvino")
    assert column(rows, "loss") == pytest.approx([rows[0]["loss"]] * 3, rel=1e-5), column(rows, "error")


@pytest.mark.slow
def test_two_runtimes_are_compared_live(cli, sweep):
    signatures = column(sweep(*convnet(width=5), "suite=inference", BOTH), "signature")
    (line,) = json.loads(cli("compare", *signatures, "--live", "--format", "json").out)
    assert (line["status_a"], line["status_b"], line["paired"]) == ("ok", "ok", True)
    assert line["ratio"] > 0 and line["memory_ratio"] > 0


def test_a_missing_runtime_gives_its_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "pip install '.[openvino]'" in cli(*QUICK, "optimize=openvino", code=2).err
    if not extras.is_installed("tensorrt"):
        assert "pip install '.[tensorrt]'" in cli(*QUICK, "optimize=tensorrt", code=2).err


@pytest.mark.slow
def test_no_usage_statistics_are_set_up(start, tmp_path):
    """Each library writes an identifier into the home folder before it sends anything."""
    (home := tmp_path / "home").mkdir()
    switches = dict.fromkeys(["CI", "NNCF_CI", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"], "")
    environment = switches | {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    run = start("-m", *QUICK, *exported("reports_switches"), BOTH, "precision=int8", "strict=true", env=environment)
    assert run.communicate() and run.returncode == 0
    assert [path for path in home.rglob("*") if path.is_file()] == []
