"""Turns each question of a search into a stored experiment, with no more effort than the question needs."""

import math
from collections.abc import Sequence

from bench_runner.benchmarks.spec import FUSABLE, TrackSpec
from bench_runner.config.experiment import Experiment
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.planning.variants import note_original
from bench_runner.config.setting import SETTING, Resolved
from bench_runner.config.signature import signature
from bench_runner.config.variants import first_values, step_settings, with_first_values
from bench_runner.core import tree, units
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.run.incremental import IncrementalSweep, was_cut_off
from bench_runner.run.listener import Listener
from bench_runner.status import Status
from bench_runner.store.settings import ran_on
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.candidates import Candidate, Rival
from bench_runner.tuning.options import FUSED, Search
from bench_runner.tuning.quality import Quality
from bench_runner.tuning.search import Ladder
from bench_runner.tuning.song import FIRST_LOOK, Song

_SLOW_STEP_S = 0.7  # From here on steps are counted out. They outlast most of the noise that pairing cancels.
_LONG_STEP_S = 3.0
_QUICK_S, _SCREENING_S = 4.0, 6.0
_CONFIRMING_SHARE = 1 / 60  # of the budget
_LEAST_S = 1.0


class Prober:
    def __init__(self, search: Search, measure: IncrementalSweep, budget: Budget, listener: Listener) -> None:
        self._search, self._measure, self._budget, self._listener = search, measure, budget, listener
        self.quality = Quality(search)
        options = search.config.suite[search.benchmark]
        self._has_song = isinstance(options, TrackSpec) and options.split
        self.song = Song.as_planned(search.config) if self._has_song else None
        self._first: Row | None = None  # that ran
        self._float_layers: dict[int, list[str]] = {}  # by experiment

    def __call__(self, candidate: Candidate, size: int, rival: Rival | None) -> Row:
        if self._has_song and not self.song:
            if (row := self._look_at_song(candidate, size))["status"] != Status.OK:
                return row
            self.song = Song.as_measured(self._search.config, row)
        doing = "Confirming" if rival and rival.is_final else "Trying"
        row = self.run(
            self.experiment(candidate, size, rival),
            f"{doing} {candidate.name} at {self._search.key}={size * self._search.step}",
        )
        if row["status"] == Status.OK:
            self._first = self._first or row
            if row["float_layers"] is not None:
                self._float_layers.setdefault(candidate.index, list(dict.fromkeys(row["float_layers"])))
        return row

    def run(self, experiment: Experiment, doing: str) -> Row:
        """Raises OutOfTime if the budget has set its time limit, and that ends it."""
        limit_s = experiment.plain["timeout_s"]
        is_limited = limit_s != self._search.config.timeout_s
        if not self._measure.stored(experiment):
            if is_limited and limit_s <= _LEAST_S:
                raise OutOfTime
            of_budget = f" of {units.clock(self._search.budget_s)}" if self._search.budget_s else ""
            self._listener.note(f"{units.clock(self._budget.spent_s)}{of_budget}: {doing}.")
        row = self._measure(experiment)[0]
        if is_limited and was_cut_off(row):
            raise OutOfTime
        return row

    def is_stored(self, candidate: Candidate, size: int, rival: Rival) -> bool:
        return bool(self._measure.stored(self.experiment(candidate, size, rival)))

    def obstacle(self, candidate: Candidate) -> str | None:
        return self.quality.obstacle(candidate, self._first)

    def ladders(self) -> Sequence[Ladder]:
        assert self._first is not None
        threads = self._first["threads"]
        ladders: list[Ladder] = (
            list(self.song.ladders()) if self.song and self.quality.sees_seams(self.song, self._first) else []
        )
        options = self._search.config.suite[self._search.benchmark]
        if getattr(options, "optimizer", None) in FUSABLE and not getattr(options, "fused", None):
            ladders.append([{FUSED: True}])
        if not ran_on(self._first).is_accelerator:
            ladders.append([{"threads": threads >> halvings} for halvings in range(1, threads.bit_length())])
        return [ladder for ladder in ladders if ladder and set(ladder[0]) <= set(self._search.tweaks)]

    def experiment(self, candidate: Candidate, size: int, rival: Rival | None) -> Experiment:
        search, is_final = self._search, bool(rival and rival.is_final)
        plain = tree.copy(search.experiments[candidate.index].plain) | {search.key: size * search.step}
        if candidate.index in self._float_layers and plain["precision"]["float_layers"] is None:
            plain["precision"]["float_layers"] = self._float_layers[candidate.index]
        original, firsts = tree.copy(with_first_values(plain)), first_values(plain)
        for key, value in candidate.tweaks.items():
            firsts = {key: tree.get(original, key)} | firsts
            tree.put(plain, key, value)
        is_paired = is_final or bool(rival and rival.row["time_s"] < _SLOW_STEP_S)
        if rival:
            theirs = search.experiments[rival.candidate.index].plain
            plain["baseline"] |= _as_baseline(theirs) | {search.key: rival.size * search.step}
            for key, value in step_settings(theirs).items():
                firsts[key] = value
                tree.put(original, key, value)
        if self.song and not search.limits.latency_s:  # which is for the whole song
            sides = [plain, original | {"batch_size": rival.size * search.step}] if rival and is_paired else [plain]
            needs_seams = bool(set(firsts) - {"threads"})  # to show their loss
            excerpt = self.song.excerpt_for(sides, needs_seams)
            for own in (plain, original):
                own["suite"]["track"] |= excerpt
        if firsts:
            note_original(plain, original, firsts)
            plain["variants"] = list(firsts)
        plain["baseline"]["enabled"] &= is_paired
        plain["save_allocations"] = not is_final
        plain["verify"] = self.quality.of(candidate, rival, self._first)
        plain["timing"] = self._timing(plain, self._step_s(candidate, size, rival), rival)
        plain["timeout_s"] = self.time_limit(self._budget.left_s if is_final else self._budget.for_a_probe_s)
        return Experiment(signature(plain), plain)

    def time_limit(self, allowed_s: float) -> float | None:
        """Until something has run there is no answer, so the budget does not cut it off."""
        own_s = self._search.config.timeout_s
        return max(_LEAST_S, round(allowed_s, 1)) if self._first and allowed_s < (own_s or math.inf) else own_s

    def _step_s(self, candidate: Candidate, size: int, rival: Rival | None) -> float:
        """As far as it can be told beforehand."""
        if rival:
            return float(rival.row["time_s"])
        known = [row["time_s"] * size / own for own, row in candidate.probes.items() if row["time_s"]]
        return float(known[-1] if known else 0)

    def _timing(self, plain: Tree, step_s: float, rival: Rival | None) -> Tree:
        timing, is_final = dict(plain["timing"]), bool(rival and rival.is_final)
        if not is_final:
            timing["processes"] = 1
        if self._search.finds_largest and (is_final or not rival):
            return timing
        most_s = _CONFIRMING_SHARE * self._budget.limit_s if is_final else _SCREENING_S if rival else _QUICK_S
        timing["budget_s"] = min(timing["budget_s"], max(most_s, _QUICK_S))
        if step_s >= _SLOW_STEP_S:
            counted = {
                "warmup": 1 if step_s >= _LONG_STEP_S else "auto",
                "iterations": 1 + (step_s < _LONG_STEP_S),
                "processes": 3,
            }
            timing |= {name: count for name, count in counted.items() if timing[name] == "auto"}
        return timing

    def _look_at_song(self, candidate: Candidate, size: int) -> Row:
        plain = self.experiment(candidate, size, None).plain
        plain["suite"]["track"]["length"] = FIRST_LOOK
        plain["timing"] |= {"warmup": 1, "iterations": 1}
        return self.run(Experiment(signature(plain), plain), "Finding the model's chunk")


def _as_baseline(plain: Tree) -> Tree:
    names = {"precision": precision_label(plain), "optimize": optimize_label(plain)}
    resolved = {key: plain[key] for key in Resolved.model_fields}
    return {key: plain[key] for key in SETTING} | names | {"resolved": resolved}
