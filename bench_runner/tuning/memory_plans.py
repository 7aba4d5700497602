"""For a training batch that does not fit: the mixes of accumulation and checkpointing that are predicted to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench_runner.backends.spec import EagerSpec
from bench_runner.benchmarks.spec import FUSABLE, TrainSpec
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.core import units
from bench_runner.memory.need import Fits
from bench_runner.memory.prediction import Predictor
from bench_runner.memory.stored_probes import StoredProbes
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import OTHER_STATISTICS, Status
from bench_runner.tuning.options import FUSED, Search

MemoryPlan = dict[str, Any]  # options of suite.train


def with_mixes(search: Search, probes: StoredProbes, limit_bytes: int, counts_process: bool) -> Search:
    """The same search if its batch surely fits as it is. Else it holds the batch, and each setting gets a mix."""
    planners: dict[object, _Mixer] = {}
    experiments: list[Experiment] = []
    for experiment in search.experiments:
        config = experiment.config.model_copy(update={"optimize": EagerSpec()})  # which needs no compiling
        mixer = planners.setdefault(
            (config.precision, repr(config.model)), _Mixer(config, search, probes, limit_bytes, counts_process)
        )
        if not experiments and mixer.mixes() == [{}]:
            hint = f"batch_size={search.least * search.step} fits, so larger ones were tried. --max-size would hold it."
            return replace(search, hints=search.hints + [hint] * (search.most > search.least))
        experiments += [_with(experiment, mix) for mix in mixer.mixes()[: 1 if experiments else None]]
    own = next(iter(planners.values()))
    tweaks = list(dict.fromkeys([*search.tweaks, FUSED]))
    more: dict[str, Any] = {"hints": search.hints + own.hints, "tweaks": tweaks, "has_own": {} in own.mixes()}
    return replace(search, experiments=experiments, most=search.least, finds_largest=False, **more)


def _with(experiment: Experiment, mix: MemoryPlan) -> Experiment:
    plain = experiment.config.with_options("train", **mix).plain()
    return Experiment(signature(plain), plain)


class _Mixer:
    def __init__(
        self, config: Config, search: Search, probes: StoredProbes, limit_bytes: int, counts_process: bool
    ) -> None:
        self._config, self._probes, self._limit_bytes = config, probes, limit_bytes
        self._counts_process = counts_process
        self._batch_size = search.least * search.step
        self._predictors: dict[str, Predictor] = {}
        self._mixes: list[MemoryPlan] = []
        self._unsupported: set[str] = set()
        self.hints: list[str] = []

    def mixes(self) -> list[MemoryPlan]:
        """The least of each kind that is predicted to fit. One that only may fit comes after those."""
        if self._mixes:
            return self._mixes
        try:
            plain = self._verdict({}, may_raise=True)
        except WorkerFailed as failure:
            plain = "no" if failure.status == Status.OOM else "yes"  # The search will meet that failure, and name it.
        if plain == "yes":
            self._mixes = [{}]
            return self._mixes
        options = self._config.suite["train"]
        found = list(self._candidates({}))
        if not found and isinstance(options, TrainSpec) and options.optimizer in FUSABLE:
            found = list(self._candidates({"fused": True}))
        sure, unsure = ([mix for mix, own in found if own == verdict] for verdict in ("yes", "unsure"))
        self._mixes = [{}] * (plain == "unsure") + sure + unsure or [self._most_frugal()]
        return self._mixes

    def _candidates(self, base: MemoryPlan) -> Iterator[tuple[MemoryPlan, Fits]]:
        counts = [n for n in range(2, self._batch_size + 1) if self._batch_size % n == 0 or n.bit_count() == 1]
        counts *= self._may_accumulate()
        yield from self._least([base | {"accumulate": count} for count in counts])
        whole = base | {"checkpointing": 1.0}
        if self._verdict(whole) == "no":
            yield from self._least([whole | {"accumulate": count} for count in counts])
        elif self._verdict(base | {"checkpointing": 0.5}) == "no":
            yield from self._least([base | {"checkpointing": 0.75}, whole])
        else:
            yield from self._least([base | {"checkpointing": share} for share in (0.25, 0.5, 0.75, 1.0)])

    def _least(self, mixes: list[MemoryPlan]) -> Iterator[tuple[MemoryPlan, Fits]]:
        for mix in mixes:
            if (verdict := self._verdict(mix)) != "no":
                yield mix, verdict
            if verdict == "yes":
                return

    def _may_accumulate(self) -> bool:
        has_norms = any(one.columns.get("batch_norm_layers") for one in self._predictors.values())
        if has_norms and (hint := f"Accumulation was not tried. {OTHER_STATISTICS}") not in self.hints:
            self.hints.append(hint)
        return not has_norms

    def _most_frugal(self) -> MemoryPlan:
        """A prediction may be wrong, so one run has the last word."""
        mix = {"checkpointing": 1.0, "accumulate": self._batch_size if self._may_accumulate() else 1}
        return {name: x for name, x in mix.items() if name not in self._unsupported and (name, x) != ("accumulate", 1)}

    def _verdict(self, mix: MemoryPlan, may_raise: bool = False) -> Fits:
        if self._unsupported & mix.keys():
            return "no"
        probed = mix | ({"accumulate": 2} if "accumulate" in mix else {})
        try:
            if (name := repr(probed)) not in self._predictors:
                self._predictors[name] = self._probes.predictor(self._config.with_options("train", **probed), "train")
            predictor = self._predictors[name]
            found = predictor.at(self._batch_size, pieces=mix.get("accumulate"))
        except WorkerFailed as failure:
            if may_raise:
                raise
            if failure.status != Status.OOM and len(mix) == 1:
                self._unsupported |= mix.keys()
                self.hints.append(f"suite.train.{next(iter(mix))} was not tried. {failure}")
            return "no"
        verdict = predictor.overhead(predictor.kind, self._counts_process).fits(found, self._limit_bytes)
        if not mix and verdict == "no":
            size = f"batch_size={self._batch_size} is predicted to need {units.size(found.bytes)}"
            self.hints.append(f"As it is, {size}, so it was not run.")
        return verdict
