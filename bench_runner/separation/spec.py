from bench_runner.data.spec import StemsData

__all__ = ["StemsData"]
