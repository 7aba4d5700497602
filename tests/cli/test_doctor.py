import re
from itertools import takewhile
from types import SimpleNamespace

import pytest
import torch

from bench_runner.cli.checkup import check_up
from bench_runner.core import units
from tests.fake_nvml import pretend
from tests.harness import write


def test_doctor_reports_and_says_what_to_do(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    write("file", "")
    out = cli("doctor", "output_dir=file/store", code=1).out
    assert f"torch {torch.__version__}" in out and re.search(r"paired with itself it measured \d\.\d+ ±", out)
    assert re.search(r"no C\+\+ compiler\n +-> .*install g\+\+", out) and "cannot be written" in out


@pytest.mark.xdist_group("shared_machine")
def test_doctor_names_a_busy_gpu_and_what_aot_lacks(monkeypatch, tmp_path):
    def findings():
        early = takewhile(lambda finding: finding.topic != "compiler", check_up(tmp_path, print))
        return {finding.topic: finding for finding in early}

    pretend(monkeypatch, "A", "0", ComputeRunningProcesses=lambda _: [SimpleNamespace(pid=77)])
    monkeypatch.setenv("PRETEND_FULL", "0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    found = findings()
    assert found["gpu"].text == "cuda:0 is busy: process 77 is using it" and "CUDA_HOME" in found["cuda toolkit"].fix
    write("include/cuda.h", "")
    assert findings()["cuda toolkit"].fix is None


def test_sizes_and_durations():
    assert [units.parse_size(text) for text in ("8GiB", "8G", "8 gb", "0.5KiB")] == [2**33, 2**33, 8 * 10**9, 512]
    assert [units.parse_seconds(text) for text in ("50ms", "2s", "7us")] == pytest.approx([0.05, 2, 7e-6])
    for text in ("8", "GiB", "0GiB", "-1GiB"):
        with pytest.raises(ValueError, match=text):
            units.parse_size(text)
