"""What this machine's CPU can do, asked without importing torch."""

from pathlib import Path

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def computes_in_bf16() -> bool:
    """Returns whether the CPU has bf16 instructions. Without them bf16 is emulated, and many times slower than fp32."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not _BF16_FLAGS.isdisjoint(info.read_text().split())
