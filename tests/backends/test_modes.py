import tempfile
from pathlib import Path

import pytest
import torch

from tests.harness import COMPARED, QUICK, VERIFIED, column, convnet, exported, known


@pytest.mark.slow
def test_aot_runs_is_verified_and_can_be_saved(sweep, warm_compiler):
    model = [*known("linear", "[batch,512]", size=512), "optimize=aot", "save_artifact=true", "timing.processes=2"]
    inference, train = sweep(*model, base=COMPARED)
    assert (inference["status"], inference["verification"]) == ("ok", "passed"), inference["error"]
    assert inference["compile_s"] > 1000 * inference["time_s"]  # A C++ compiler ran.
    assert (inference["paired"], inference["pairs"], inference["baseline_status"]) == (True, 2, "ok")
    assert inference["peak_memory_bytes"] == pytest.approx(2**20, rel=0.02)  # its weights, counted once
    assert torch._inductor.aoti_load_package(inference["artifact"])(torch.ones(1, 512)).shape == (1, 512)
    assert (train["status"], train["error"]) == ("unsupported", "AOTInductor compiles for inference only.")


@pytest.mark.slow
def test_aot_leaves_nothing_in_the_temporary_folder(start):
    with tempfile.TemporaryDirectory() as folder:
        run = start(*QUICK, *known("Scales"), "suite=inference", "optimize=aot", "strict=true", env={"TMPDIR": folder})
        assert run.communicate() and run.returncode == 0
        left = [path for path in Path(folder).rglob("*") if path.is_file() or path.name.startswith("aot")]
        assert {path.name for path in left} <= {"_remote_module_non_scriptable.py"}  # from importing torch 2.9


def test_a_trace_can_be_saved(sweep):
    (row,) = sweep(*known("Scales"), "suite=inference", "optimize=jit", "save_artifact=true")
    assert torch.jit.load(row["artifact"])(torch.ones(1, 4)).eq(2).all()


@pytest.mark.slow
def test_max_autotune_with_channels_last_and_reduce_overhead_on_a_cpu(sweep, warm_compiler):
    modes = ["optimize=compile_max_autotune,compile_reduce_overhead", "optimize.channels_last=true"]
    tuned, graphed = sweep(*convnet(), "suite=inference", *modes, base=[*QUICK, "verify.enabled=true"])
    assert (tuned["optimize"], tuned["verification"]) == ("compile_max_autotune+channels_last", "passed"), tuned[
        "error"
    ]
    assert graphed["status"] == "unsupported" and "CUDA graphs" in graphed["error"]


@pytest.mark.slow
def test_recompiles_in_the_timed_loop_are_recorded_and_running_out_of_them_is_not_called_compiled(sweep, warm_compiler):
    rows = sweep(*known("Recompiles", from_call=3), "suite=inference", "optimize=compile", "timing.iterations=3,14")
    assert column(rows, "status") == ["ok", "unsupported"], column(rows, "error")
    assert rows[0]["recompiles"] == 2 and "recompiled during the timed steps" in rows[0]["warnings"]
    assert "recompile limit" in rows[1]["error"]


@pytest.mark.slow
def test_regional_compiles_each_kind_of_block_once(sweep, warm_compiler):
    rows = sweep(*exported("blocks"), "suite=default", "optimize=compile_regional", "batch_size=2", base=VERIFIED)
    for row in rows:
        assert (row["verification"], row["compiled_blocks"], row["compiled_graphs"]) == (
            "passed",
            {"Block": 5},
            2 + (row["benchmark"] == "train"),
        )
    (row,) = sweep(*exported("Spectral"), "optimize=compile_regional")
    assert row["status"] == "unsupported" and "no repeated blocks" in row["error"]
