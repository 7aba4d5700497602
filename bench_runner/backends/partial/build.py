"""Builds a module's program: of the whole module if the mode takes that, and else of its parts."""

from torch import nn

from bench_runner.backends.mode import Mode
from bench_runner.backends.program import Program
from bench_runner.backends.workload import Workload


def build_whole_or_in_parts(mode: Mode, module: nn.Module, workload: Workload) -> Program:
    return mode.build(module, workload)
