"""For the specs that entry points name. It imports no torch, and neither should they."""

from bench_runner.backends.spec import ModeSpec, Usage
from bench_runner.benchmarks.spec import BenchmarkSpec, InferenceSpec, TrainSpec
from bench_runner.config.roles import Role
from bench_runner.config.section import Count, Positive, Text
from bench_runner.core.columns import Column
from bench_runner.data.spec import DataSpec, FileData
from bench_runner.models.input_spec import TensorSpec
from bench_runner.models.spec import ModelSpec
from bench_runner.run.spec import LauncherSpec

__all__ = [
    "BenchmarkSpec",
    "Column",
    "Count",
    "DataSpec",
    "FileData",
    "InferenceSpec",
    "LauncherSpec",
    "ModeSpec",
    "ModelSpec",
    "Positive",
    "Role",
    "TensorSpec",
    "Text",
    "TrainSpec",
    "Usage",
]
