"""For the implementations of modes, benchmarks, model sources and data sets, which run in a worker."""

from bench_runner.backends.mode import Mode
from bench_runner.backends.program import Program
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.inference import Inference
from bench_runner.benchmarks.train import Train
from bench_runner.data.items import Items, Wanted
from bench_runner.models.model import Audio, Model
from bench_runner.models.precision import with_autocast
from bench_runner.models.tasks import TASKS
from bench_runner.status import Unsupported

__all__ = [
    "TASKS",
    "Audio",
    "Benchmark",
    "Inference",
    "Items",
    "Mode",
    "Model",
    "Program",
    "Recipe",
    "Setup",
    "Train",
    "Unsupported",
    "Wanted",
    "Workload",
    "with_autocast",
]
