"""How each candidate's output is judged, and which cannot be judged at all."""

from bench_runner.core import tree
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.processor import computes_in_bf16
from bench_runner.store.settings import is_untrained, ran_on
from bench_runner.tuning.candidates import Candidate, Rival
from bench_runner.tuning.options import Search
from bench_runner.tuning.song import Song

_LEAST_ERROR = {"int8": 3e-3, "bf16": 5e-4}  # that these types give
_UNTRAINED = "Untrained weights do not show what quality is lost, so {} not tried. Give model.checkpoint."
_SEAMS = "overlap, shifts and chunk were"


class Quality:
    def __init__(self, search: Search) -> None:
        self._search, self._verify = search, search.config.verify
        self.hints = dict.fromkeys(search.hints)

    @property
    def _most_error(self) -> float:
        snr_db = self._verify.min_snr_db
        return min(self._verify.tolerance or 1.0, 10 ** (-snr_db / 20) if snr_db else 1.0)

    def obstacle(self, candidate: Candidate, first: Row | None) -> str | None:
        """`first` is any row of the model that ran."""
        kind = self._search.experiments[candidate.index].config.precision.computes_in
        if not candidate.traits.is_optional or first is None:
            return None
        if kind == "bf16" and not ran_on(first).is_accelerator and not computes_in_bf16():
            return "this CPU has no bf16 instructions"
        if self._most_error < _LEAST_ERROR.get(kind, 0):
            return "its type cannot meet the limit on quality"
        if kind == "int8" and is_untrained(first):
            self.hints[_UNTRAINED.format("int8 was")] = None
            return "the weights are untrained"
        return None

    def sees_seams(self, song: Song, first: Row) -> bool:
        """Whether the loss from another overlap, number of shifts or chunk can be measured."""
        if not self._search.config.has_samples("track"):
            hint = f"With no real song, {_SEAMS} not tried. Give suite.track.file."
        elif is_untrained(first):
            hint = _UNTRAINED.format(_SEAMS)
        elif not song.shows_seams:
            hint = f"The song is shorter than four chunks, so {_SEAMS} not tried."
        else:
            return self._verify.enabled
        self.hints[hint] = None
        return False

    def of(self, candidate: Candidate, rival: Rival | None, first: Row | None) -> Tree:
        """Its `verify` section."""
        experiment = self._search.experiments[candidate.index]
        config, verify = experiment.config, tree.copy(experiment.plain["verify"])
        is_variant = bool(config.may_be_variant or candidate.tweaks)
        if rival is None or (config.setting.is_out_of_the_box and not is_variant):
            verify["enabled"] = False
        if rival is None or first is None:
            return dict(verify)
        verify["stage"] = "confirm" if rival.is_final else "screen"
        return dict(verify)
