"""The parts that gather evidence: padding, cores, and the forked copy."""

import math
import os
import sys
import time

import pytest
import torch

from bench_runner.profiling.findings.inside.cores import cpu_quota
from bench_runner.profiling.findings.inside.forked import run_forked
from bench_runner.profiling.findings.inside.padding import PaddingLog

IS_REAL = torch.arange(16) < torch.tensor([[2], [4], [6]])
TOKENS = torch.arange(2, 50).reshape(3, 16)
FRAMES = torch.ones(3, 16, 2)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="trials need Linux")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("inputs", "fraction"),
    [
        ([("input_ids", TOKENS), ("attention_mask", IS_REAL.long())], 0.75),
        ([("input_ids", TOKENS), ("attention_mask", IS_REAL.flip(1).long())], 0.75),
        ([("", FRAMES), ("src_key_padding_mask", ~IS_REAL)], 0.75),
        ([("", FRAMES), ("", torch.arange(16) >= torch.tensor([[0], [12], [12]]))], 0.5),
        ([("", TOKENS.where(IS_REAL, 1))], 0.75),
        ([("", (TOKENS * IS_REAL).T)], 0.75),
        ([("", FRAMES * IS_REAL[..., None])], 0.75),
        ([("", TOKENS)], None),
        ([("", torch.zeros(3, 16))], None),
        ([("", torch.ones(3, 16, dtype=torch.long))], None),
        ([("", FRAMES), ("mask", torch.ones(16, 16).tril().bool())], None),
        ([("", FRAMES), ("mask", TOKENS % 3 == 0)], None),
    ],
)
def test_padding(inputs, fraction):
    log = PaddingLog()
    log.add(inputs, calls=1)
    assert getattr(log.summary(), "fraction", None) == fraction


@pytest.mark.quick
@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/job/task", {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/job", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_a_cgroups_quota(tmp_path, membership, files, quota):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == quota


@needs_linux
def test_a_forked_copy_can_neither_open_a_file_nor_take_much_memory(tmp_path):
    def job():
        try:
            (tmp_path / "log").write_text("x")
        except OSError:
            yield {"file": "refused"}
        try:
            torch.empty(3 * 2**30, dtype=torch.uint8)
        except RuntimeError:
            yield {"memory": "refused"}

    assert run_forked(job, limit_s=60) == {"file": "refused", "memory": "refused"}
    assert not list(tmp_path.iterdir())


@needs_linux
def test_a_forked_copy_that_hangs_is_ended_and_its_first_results_count():
    def job():
        yield {"pid": os.getpid()}
        time.sleep(600)

    pid = run_forked(job, limit_s=2)["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@needs_linux
def test_a_forked_copy_can_use_threads_after_the_script_has():
    def job():
        yield {"sum": float(torch.ones(2**20).exp2().sum())}

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = next(job())
        assert run_forked(job, limit_s=60) == expected
    finally:
        torch.set_num_threads(threads)
