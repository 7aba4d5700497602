from bench_runner.data.sources.build import build_data

__all__ = ["build_data"]
