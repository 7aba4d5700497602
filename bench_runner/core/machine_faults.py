"""Tells from the text of other libraries' errors that the machine failed, and not the model or its setting."""

import os
import re
import shutil
from pathlib import Path

OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA (driver )?error: out of memory|\[CUDA\]: out of memory"
    r"|(CUBLAS_STATUS|CUDNN_STATUS|CUSOLVER_STATUS|CUSPARSE_STATUS|CUFFT)_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|DefaultCPUAllocator: (can't allocate memory|not enough memory)|std::bad_alloc"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator"  # on a MIG slice
    r"|Cuda failure (2 )?'out of memory'"  # from NCCL
    r"|Failed to allocate (memory for requested buffer|\d+ bytes of memory)"  # from ONNX Runtime and OpenVINO
)
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")
_LEAST_FREE_BYTES = 2**20
_OTHER_FAULTS = {
    r"Too many open files": "it is out of file descriptors. Raise `ulimit -n`.",
    r"Read-only file system|Input/output error|Stale file handle": "a file system failed.",
    r"InvalidCxxCompiler|Failed to find C compiler": "it has no compiler. Install g++, or set CXX.",
    r"Killed signal terminated program|cc1plus: out of memory": "the compiler ran out of memory.",
    r"Python\.h: No such file": "it lacks Python's headers. Install python3-dev.",
    r"CUDA_HOME environment variable is not set": "it lacks the CUDA toolkit. Install it, and set CUDA_HOME.",
}


def machine_fault(text: str) -> str | None:
    """Says what is wrong with the machine, if the errors' text shows that.

    Compilers and archives do not always say why they could not write, so the free space is read too.
    """
    if "/torch_" in text and "No space" in text:  # shared memory, which has a message of its own
        return None
    folder = os.environ.get("TMPDIR", "/tmp")
    is_full = Path(folder).is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES
    if is_full or _FULL_DISK.search(text):
        return f"a disk is full or at its limit. Compiling and verifying write to {folder}: make room, or set TMPDIR."
    return next((fault for pattern, fault in _OTHER_FAULTS.items() if re.search(pattern, text)), None)
