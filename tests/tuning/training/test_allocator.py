import subprocess
import sys

import pytest

from bench_runner.portable.allocator import has_glibc

FAULTS = """
import resource
from bench_runner.portable.allocator import keep_freed_memory

def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**22 for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print([faults_of_a_step() for _ in range(4)][-1])
keep_freed_memory()
print([faults_of_a_step() for _ in range(4)][-1])
"""


@pytest.mark.skipif(not has_glibc(), reason="needs glibc")
def test_a_step_faults_no_pages_in_again():
    before, after = map(int, subprocess.check_output([sys.executable, "-c", FAULTS]).split())
    assert after < before / 4
