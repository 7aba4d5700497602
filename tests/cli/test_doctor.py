import re
from itertools import takewhile
from types import SimpleNamespace

import pytest
import torch

from bench_runner.cli.checkup import check_up
from tests.fake_nvml import pretend
from tests.harness import write


def test_doctor_reports_and_says_what_to_do(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    write("file", "")
    out = cli("doctor", "output_dir=file/store", code=1).out
    assert f"torch {torch.__version__}" in out and re.search(r"paired with itself it measured \d\.\d+ ±", out)
    assert re.search(r"no C\+\+ compiler\n +-> .*install g\+\+", out) and "cannot be written" in out


@pytest.mark.slow
@pytest.mark.xdist_group("shared_machine")
def test_doctor_names_a_busy_gpu_and_what_aot_lacks(monkeypatch, tmp_path):
    def findings():
        early = takewhile(lambda finding: finding.topic != "compiler", check_up(tmp_path, print))
        return {finding.topic: finding for finding in early}

    pretend(monkeypatch, "A", "0", ComputeRunningProcesses=lambda _: [SimpleNamespace(pid=77)])
    monkeypatch.setenv("PRETEND_FULL", "0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    by_topic = findings()
    assert by_topic["gpu"].text == "cuda:0 is busy: process 77 is using it"
    assert "CUDA_HOME" in by_topic["cuda toolkit"].fix
    write("include/cuda.h", "")
    assert findings()["cuda toolkit"].fix is None
