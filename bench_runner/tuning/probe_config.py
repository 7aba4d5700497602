"""Writes a probe as the config of an experiment, with no more effort than the probe's question needs.

This is the only place that edits a probe's config. What it writes decides the probe's signature, and whether a resumed
search finds the probe in the store.
"""

from dataclasses import dataclass
from typing import Any

from bench_runner.config.experiment import Experiment
from bench_runner.config.helper_keys import forget_helpers
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.planning.variants import note_original
from bench_runner.config.setting import SETTING, BaselineSections
from bench_runner.config.signature import signature
from bench_runner.config.variants import first_values, step_settings, with_first_values
from bench_runner.core import tree
from bench_runner.core.tree import Tree
from bench_runner.tuning.candidates import SETTING_TWEAKS
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.probe import Probe
from bench_runner.tuning.song import Song
from bench_runner.tuning.stage import Stage, set_stage

_SLOW_STEP_S = 0.7  # From here on steps are counted out. They outlast most of the noise that pairing cancels.
_LONG_STEP_S = 3.0
# The most time for timing: of a probe that runs alone, of one that is screened, and of one that confirms.
_ALONE_S = 4.0
_SCREENING_S = 6.0
_CONFIRMING_SHARE = 1 / 60  # of the budget
_SHARE_OF_SLACK = 1 / 5  # It is spent alone, in pairs and again by the export, each of which may overrun.
_FIRST_LOOK = "2s"


@dataclass(frozen=True, kw_only=True)
class ProbeConfig:
    """A probe, with what the prober has learnt that its config depends on."""

    probe: Probe
    plan: SearchPlan
    song: Song | None
    float_layers: list[str] | None  # that an earlier int8 probe of the same setting kept in float
    budget_s: float  # of the whole search
    timeout_s: float | None
    slack_s: float = 0.0  # what the budget has beyond the reserve
    curve_steps: int | None = None  # that the budget has time for

    def experiment(self) -> Experiment:
        probe = self.probe
        plain = tree.copy(self._planned.plain)
        forget_helpers(plain, [self.plan.key, *probe.candidate.tweaks])
        if not self.plan.is_replay or self._is_larger_batch:
            plain[self.plan.key] = probe.size * self.plan.step
        for key in probe.candidate.tweaks.keys() & SETTING_TWEAKS:
            tree.put(plain, key, probe.candidate.tweaks[key])
        if self.float_layers is not None and plain["precision"]["float_layers"] is None:
            plain["precision"]["float_layers"] = self.float_layers
        self._set_comparison(plain)
        self._set_check(plain)
        self._set_timing(plain["timing"])
        plain["save_allocations"] = not probe.confirms
        plain["timeout_s"] = self.timeout_s
        return Experiment(signature(plain), plain)

    def first_look(self) -> Experiment:
        """Returns the probe on a moment of a track, which is enough to learn the model's rate and chunk."""
        plain = self.experiment().plain
        plain["suite"]["track"]["length"] = _FIRST_LOOK
        plain["timing"] |= {"warmup": 1, "iterations": 1}
        return Experiment(signature(plain), plain)

    @property
    def _planned(self) -> Experiment:
        return self.plan.experiments[self.probe.candidate.index]

    @property
    def _is_larger_batch(self) -> bool:
        return self.probe.size in self.plan.larger_batches

    @property
    def _is_paired(self) -> bool:
        baseline = self.probe.baseline
        if baseline is None or self._is_larger_batch:
            return False
        return self.probe.confirms or self.plan.is_replay or baseline.row["time_s"] < _SLOW_STEP_S

    def _set_comparison(self, plain: Tree) -> None:
        """Applies the candidate's tweaks, and describes the baseline that it is compared with.

        `original` is the config without the tweaks that are stored as variants, and `firsts` has its values of them.
        """
        baseline = self.probe.baseline
        original = tree.copy(with_first_values(plain))
        firsts: dict[str, Any] = first_values(plain)
        for key, value in self.probe.candidate.variant_tweaks.items():
            firsts = {key: tree.get(original, key)} | firsts
            tree.put(plain, key, value)
        if baseline:
            baseline_plain = self.plan.experiments[baseline.candidate.index].plain
            plain["baseline"] |= _baseline_section(baseline_plain)
            if not self.plan.is_replay:
                plain["baseline"][self.plan.key] = baseline.size * self.plan.step
            for key, value in step_settings(baseline_plain).items():
                firsts[key] = value
                tree.put(original, key, value)
        self._shorten_song(plain, original, has_variant=bool(set(firsts) - {"threads"}))
        if firsts:
            note_original(plain, original, firsts)
            plain["variants"] = list(firsts)
        if not self._is_paired:
            plain["baseline"]["enabled"] = False

    def _shorten_song(self, plain: Tree, original: Tree, has_variant: bool) -> None:
        """Gives both configs the same excerpt. A variant needs seams between chunks to show its loss."""
        if not self.song or self.plan.limits.latency_s:  # A limit on latency is for the whole song.
            return
        timed = [plain]
        if self.probe.baseline and self._is_paired:
            timed.append(original | {"batch_size": self.probe.baseline.size * self.plan.step})
        excerpt = self.song.excerpt_for(timed, needs_seams=has_variant)
        plain["suite"]["track"] |= excerpt
        original["suite"]["track"] |= excerpt

    def _set_check(self, plain: Tree) -> None:
        config = self._planned.config
        is_reference = config.setting.is_out_of_the_box and not (config.may_be_variant or self.probe.candidate.tweaks)
        if is_reference or not self.probe.baseline:
            plain["verify"]["enabled"] = False
        steps = config.verify.steps or self.curve_steps
        if steps:
            is_answer = self.probe.confirms and plain["verify"]["enabled"]
            plain["verify"]["steps"] = steps if is_answer else None
        if self.probe.baseline or self.plan.is_replay:  # With a stage, a replay times only a part of its calls.
            set_stage(plain, Stage.CONFIRM if self.probe.confirms else Stage.SCREEN)

    def _set_timing(self, timing: Tree) -> None:
        probe = self.probe
        if not probe.confirms:
            timing["processes"] = 1
        is_screening = probe.baseline is not None and not probe.confirms
        if self.plan.finds_largest and not is_screening:
            return

        has_slack = False
        if probe.confirms:
            most_s = max(_CONFIRMING_SHARE * self.budget_s, _ALONE_S)
            has_slack = _SHARE_OF_SLACK * self.slack_s > most_s
            if has_slack:  # A small gain needs more pairs to be told from noise.
                most_s = _SHARE_OF_SLACK * self.slack_s
        elif is_screening:
            most_s = _SCREENING_S
        else:
            most_s = _ALONE_S
        timing["budget_s"] = min(timing["budget_s"], most_s)

        step_s = self._expected_step_s()
        counts = {}
        if self.plan.is_replay:  # Its counted steps would be whole passes.
            if self.plan.budget_s and not has_slack and step_s >= _SLOW_STEP_S:
                counts = {"processes": 3}
        elif step_s >= _LONG_STEP_S:
            counts = {"warmup": 1, "iterations": 1, "processes": 3}
        elif step_s >= _SLOW_STEP_S:
            counts = {"iterations": 2, "processes": 3}
        for name, count in counts.items():
            if timing[name] == "auto":
                timing[name] = count

    def _expected_step_s(self) -> float:
        """Returns the time of one step, as far as it can be told beforehand, or else 0."""
        probe = self.probe
        if probe.baseline:
            return float(probe.baseline.row["time_s"])
        for size, row in reversed(probe.candidate.probes.items()):
            if row["time_s"]:
                return float(row["time_s"] * probe.size / size)
        return 0.0


def _baseline_section(plain: Tree) -> Tree:
    """Returns the keys of the `baseline` section that name this config's setting."""
    section = {key: plain[key] for key in SETTING}
    section["precision"] = precision_label(plain)
    section["optimize"] = optimize_label(plain)
    section["resolved"] = {key: plain[key] for key in BaselineSections.model_fields}
    return section
