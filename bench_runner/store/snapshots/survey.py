"""`code_roots` is in `roots`."""

from bench_runner.store.snapshots.roots import code_roots

__all__ = ["code_roots"]
