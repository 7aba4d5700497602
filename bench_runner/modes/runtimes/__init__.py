"""The modes that run a model outside PyTorch. Each runtime is one module, on the `RuntimeMode` of `runtime.py`."""

from bench_runner.portable.usage_statistics import switch_off_usage_statistics

switch_off_usage_statistics()
