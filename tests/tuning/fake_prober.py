"""A prober that measures nothing, for tests of the search's policy."""

from collections import defaultdict

from bench_runner.tuning.budget import Budget
from bench_runner.tuning.candidates import Candidate, Traits
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.search import Search


class FakeProber:
    """Answers each probe with the row that `row_for` makes of it, and remembers the probes."""

    def __init__(self, row_for, ladders=(), score_drop=lambda row, baseline_row: None):
        self._row_for = row_for
        self._ladders = ladders
        self.score_drop = score_drop
        self.probes = []

    def run(self, probe):
        row = self._row_for(probe)
        self.probes.append(probe)
        return row

    def is_stored(self, probe):
        return False

    def predict_largest(self, candidate):
        return None

    def ladders(self):
        return self._ladders

    @property
    def names(self):
        return [probe.candidate.name for probe in self.probes]

    @property
    def sizes(self):
        return [probe.size for probe in self.probes]


def made_row(size, time_s, **columns):
    """Returns a verified row of eager fp32 on a CPU. A column that is not given is None."""
    row = defaultdict(lambda: None, status="ok", benchmark="inference", device="cpu", signature="abc")
    row |= {"precision": "fp32", "optimize": "default", "verification": "passed", "loss_error": 0.0}
    row |= {"config": {"verify": {}, "precision": {}, "model": {}, "suite": {"inference": {}}}}
    row |= {"batch_size": size, "input_shape": [size], "time_s": time_s, "time_p99_s": 2 * time_s}
    row |= {"peak_memory_bytes": size}
    row |= columns
    return row


def search_of(names, prober, sizes, limits=None, budget=None, traits=None):
    traits = traits or [Traits() for _ in names]
    candidates = [Candidate(index, name, traits[index]) for index, name in enumerate(names)]
    return Search(candidates, prober, sizes=sizes, limits=limits or Limits(), budget=budget or Budget())
