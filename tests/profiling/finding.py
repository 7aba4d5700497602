"""Finds the findings of a function, on the clock of `watching`, so that their shares are exact."""

import linecache
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from bench_runner.profiling.command import evidence_of
from bench_runner.profiling.findings.inside import trials
from bench_runner.profiling.findings.observer import FindingsObserver
from bench_runner.profiling.findings.rules import find
from bench_runner.profiling.summary import summarize
from tests.profiling import watching


def findings_of(script, threads=1):
    def conclude(command, has_finished, ranks):
        evidence = [evidence_of(rank, process) for rank, process in ranks.items()]
        return find(summarize(command, has_finished, ranks), evidence)

    if "torch._dynamo" in sys.modules:  # Other tests may have compiled something.
        torch.compiler.reset()
        torch._dynamo.utils.clear_compilation_metrics()
    clock = SimpleNamespace(perf_counter=lambda: watching._Time.now_s, process_time=time.process_time)
    original_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(watching, "summarize", conclude), mock.patch.object(trials, "time", clock):
            return watching.watch(script, findings=FindingsObserver())
    finally:
        torch.set_num_threads(original_threads)


def is_planted(finding):
    """Whether it names a line that is marked as the one to edit."""
    return linecache.getline(finding.file, finding.line).rstrip().endswith("# planted")


class Costs(nn.Module):
    """Takes the milliseconds that a function of its input says."""

    def __init__(self, milliseconds=lambda x: 10, *layers):
        super().__init__()
        self.milliseconds = milliseconds
        self.layers = nn.Sequential(*layers or [nn.Linear(4, 4)])

    def forward(self, x, **_):
        watching.spend(self.milliseconds(x))
        return self.layers(x)
