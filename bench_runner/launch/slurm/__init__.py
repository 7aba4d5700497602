"""Sweeps on a SLURM cluster, through submitit."""

import sys
from types import ModuleType, SimpleNamespace

# The jobs that format 1's release queued for `tune` and `compare` have pickled objects from modules that have moved.
# Unpickling imports this package first, and then gets those objects as plain namespaces.
for _module, _name in (
    ("experiment.experiment", "Experiment"),
    ("launch.comparing", "LiveComparison"),
    ("launch.tuning", "Limits"),
    ("results.store", "Store"),
    ("results.sweep", "Sweep"),
):
    _stand_in = sys.modules[f"bench_runner.{_module}"] = ModuleType(f"bench_runner.{_module}")
    setattr(_stand_in, _name, SimpleNamespace)
