"""For the specs that entry points name. It imports no torch, and neither should they."""

from bench_runner.specs.benchmarks import BenchmarkSpec, InferenceSpec, TrainSpec
from bench_runner.specs.columns import Column
from bench_runner.specs.data import DataSpec, FileData
from bench_runner.specs.inputs import TensorSpec
from bench_runner.specs.launchers import LauncherSpec
from bench_runner.specs.models import ModelSpec
from bench_runner.specs.modes import ModeSpec, Usage
from bench_runner.specs.roles import Role
from bench_runner.specs.section import Count, Positive, Text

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
