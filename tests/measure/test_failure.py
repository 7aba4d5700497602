import multiprocessing
import os
import sys

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from bench_runner.measure.failure import classify
from bench_runner.status import Cause

OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"),
    RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory"),
    MemoryError(),
]


def by_compiler(error):
    return BackendCompilerFailed(by_compiler, error, None)


def by_user(error):
    wrapper = ValueError("the block failed")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize("wrap", [lambda error: error, by_compiler, by_user])
@pytest.mark.quick
def test_out_of_memory_is_told_from_other_errors_however_it_is_wrapped(wrap):
    assert {classify(wrap(error))[0] for error in OUT_OF_MEMORY} == {"oom"}
    assert classify(wrap(RuntimeError("mat1 and mat2 shapes cannot be multiplied")))[0] == "error"
    assert classify(wrap(RuntimeError("CUDA error: an illegal memory access was encountered")))[0] == "error"


@pytest.mark.quick
def test_a_bug_in_an_out_of_memory_handler_is_a_bug():
    error = KeyError("fallback")
    error.__context__ = MemoryError()
    assert classify(error) == ("error", "KeyError: 'fallback'", None)


def product(x):
    if x.size(0) == 3:
        raise ValueError("three rows")
    return x @ torch.ones(2, 2)


@pytest.mark.parametrize(
    ("convert", "size", "message", "cause"),
    [
        (
            torch.jit.script,
            4,
            "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x4 and 2x2)",
            Cause.PERHAPS_SIZE,
        ),
        (torch.jit.script, 3, "Error: three rows", None),
        (
            lambda f: torch.jit.trace(f, torch.ones(2, 2)),
            4,
            "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x4 and 2x2)",
            Cause.PERHAPS_SIZE,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.quick
def test_torchscripts_traceback_does_not_bury_the_cause(convert, size, message, cause):
    program = convert(product)
    with pytest.raises((RuntimeError, torch.jit.Error)) as raised:
        program(torch.ones(size, size))
    assert classify(raised.value) == ("error", message, cause)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux passes batches as file descriptors")
def test_a_loader_worker_that_dies_while_it_hands_over_a_batch():
    batches = multiprocessing.get_context("fork").SimpleQueue()
    if not (pid := os.fork()):
        batches.put(torch.ones(4))
        os._exit(1)
    os.waitpid(pid, 0)
    with pytest.raises(OSError) as raised:
        batches.get()
    status, message, _ = classify(raised.value)
    assert status == "crashed" and message.startswith("A loader worker exited unexpectedly.")
    assert classify(ConnectionResetError("of the user's own server"))[0] == "error"
