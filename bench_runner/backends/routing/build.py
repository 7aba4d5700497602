"""Builds the program of a workload."""

from torch import nn

from bench_runner.backends.mode import Mode
from bench_runner.backends.partial.build import build_whole_or_in_parts
from bench_runner.backends.program import Program
from bench_runner.backends.workload import Workload


def build_for_workload(mode: Mode, module: nn.Module, workload: Workload) -> Program:
    return build_whole_or_in_parts(mode, module, workload)
