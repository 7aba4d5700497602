"""Decides what the differences from eager fp32 mean."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from bench_runner.protocol import Discrepancy, FindingKind, Findings

# The names of two findings that every comparison of training has.
LOSS = "loss"
GRADIENT = "gradient"
OUTPUT_KINDS: tuple[FindingKind, ...] = ("output", "labels")
ROOM_FOR_A_CALL = 3  # times the tolerance, since the worst of many calls lies further out than all together

_SELF_NOISE_FACTOR = 3
_JITTER_SHARE = 0.2  # of the tolerance
_JITTERS = 2
_SENSITIVITY_FACTOR = 2.0
_LAYER_SENSITIVITY_FACTOR = 3.0  # The worst of many layers lies further out than their sum does.
_LEAST_FOR_A_LAYER = 0.02  # A ReLU that rounding flips moves a small layer's gradient by this much.
_LEAST_FOR_AN_UPDATE = 1e-3  # Adding it to a weight rounds it.
_USELESS = 1.0  # a tolerance that even a result of zero would meet
_MOST_NAMED = 3


@dataclass(frozen=True)
class Judgement:
    """The findings of one comparison, held to their tolerances."""

    findings: Findings
    limits: dict[str, float]  # the tolerance of each finding
    failed: list[str] = field(default_factory=list)  # the findings that the setting is to blame for
    is_unstable: bool = False  # whether eager fp32 differs from itself by too much to tell
    self_findings: Findings = field(default_factory=dict)  # eager fp32's against itself, if they were needed

    @property
    def unchecked(self) -> list[str]:
        """The findings that rounding alone changes so much that their check could not have failed.

        Those on awkward inputs or single calls do not count, since they may well be too sensitive to tell anything.
        """
        return [
            name
            for name, limit in self.limits.items()
            if limit >= _USELESS and self.findings[name]["kind"] not in ("awkward", "call")
        ]

    @property
    def output_limit(self) -> float:
        """The widest tolerance of an output, or that of the loss if the outputs are not known."""
        limits = [limit for name, limit in self.limits.items() if self.findings[name]["kind"] in OUTPUT_KINDS]
        return max(limits) if limits else self.limits[LOSS]

    @property
    def self_error(self) -> float | None:
        """The error between two runs of eager fp32: of the gradient, or else of the worst output."""
        if GRADIENT in self.self_findings:
            error = self.self_findings[GRADIENT]["error"]
        else:
            error = max(finding["error"] for finding in self.self_findings.values() if finding["kind"] in OUTPUT_KINDS)
        return error if math.isfinite(error) else None

    @property
    def failed_by_nan(self) -> bool:
        """Whether the main failure is a NaN or an infinity where eager fp32 has a number."""
        return bool(self.failed) and self.findings[self._main_failure()].get("has_nan", False)

    @property
    def problem(self) -> str | None:
        """A message that describes the main failure and names the other wrong outputs. None if nothing failed."""
        if not self.failed:
            return None
        main = self._main_failure()
        message = _describe(main, self.findings[main], self.limits[main])
        others = [name for name in self.failed if name != main and self.findings[name]["kind"] in OUTPUT_KINDS]
        if not others:
            return message
        listed = ", the ".join(others[:_MOST_NAMED])
        if len(others) > _MOST_NAMED:
            listed += ", and more"
        return f"{message} Also wrong: the {listed}."

    def _main_failure(self) -> str:
        """Outputs come before the gradients that follow from them, and a layer says more than all of them together."""
        layers = [name for name in self.failed if self.findings[name]["kind"] == "layer"]
        if self.failed[0] == GRADIENT and layers:
            return max(layers, key=lambda name: self.findings[name]["error"])
        return self.failed[0]


def judge(
    findings: Findings,
    tolerance: float,
    is_rounded: bool,
    widened: Collection[FindingKind],
    repeat: Callable[[], Findings],
    jittered: Callable[[float, int], Findings],
) -> Judgement:
    """Holds each finding to its tolerance, and blames the setting only for what eager fp32 does not do itself.

    `repeat` gives eager fp32's findings against itself. `jittered` does so with its weights moved by a share, for a
    seed. The kinds in `widened` get the room that such jitter shows them to need.
    """
    limits = {name: _limit(finding, tolerance, is_rounded) for name, finding in findings.items()}

    def over_limit(names: Collection[str]) -> list[str]:
        return [name for name in names if findings[name]["error"] > limits[name]]

    exceeded = over_limit(findings)
    if not exceeded:
        return Judgement(findings, limits)

    self_findings = repeat()
    suspects = [name for name in exceeded if not _is_self_noise(findings[name], self_findings.get(name), limits[name])]
    if not suspects:
        return Judgement(findings, limits, is_unstable=True, self_findings=self_findings)

    if all(findings[name]["kind"] in widened for name in suspects):
        controls = [jittered(_JITTER_SHARE * tolerance, seed) for seed in range(_JITTERS)]
        for name, finding in findings.items():
            if finding["kind"] in widened:
                limits[name] += _room_for_rounding(name, finding["kind"], controls)
    failed = over_limit(suspects)
    is_unstable = not failed and bool(over_limit(exceeded))
    return Judgement(findings, limits, failed=failed, is_unstable=is_unstable, self_findings=self_findings)


def _limit(finding: Discrepancy, tolerance: float, is_rounded: bool) -> float:
    if finding["kind"] == "layer":
        return max(tolerance, _LEAST_FOR_A_LAYER)
    if finding["kind"] == "call":
        return ROOM_FOR_A_CALL * tolerance
    if finding["kind"] == "update":
        return max(tolerance, _LEAST_FOR_AN_UPDATE)
    if finding["kind"] == "labels" and is_rounded and finding["count"] > 2:
        return tolerance + 1 / finding["count"]  # Among a few labels, one near tie is a large share.
    return tolerance


def _is_self_noise(finding: Discrepancy, self_finding: Discrepancy | None, limit: float) -> bool:
    """Whether eager fp32 differs from itself enough to explain the finding."""
    if self_finding is None or (finding["obstacle"] and not self_finding["obstacle"]):
        return False
    return self_finding["error"] > limit or finding["error"] <= _SELF_NOISE_FACTOR * self_finding["error"]


def _room_for_rounding(name: str, kind: FindingKind, controls: list[Findings]) -> float:
    """Returns what to add to a finding's tolerance, from how far jittered weights moved it."""
    factor = _LAYER_SENSITIVITY_FACTOR if kind == "layer" else _SENSITIVITY_FACTOR
    return factor * max((control[name]["error"] for control in controls if name in control), default=0.0)


def _describe(name: str, finding: Discrepancy, limit: float) -> str:
    error = finding["error"]
    if math.isinf(error):
        return f"The {name} {finding['obstacle']}."
    if finding["kind"] == "labels":
        return f"The {name} differs from eager fp32's in {error:.2%} of its values, and {limit:.2%} may."
    return f"The {name} differs from eager fp32's by a relative error of {error:.2g}, and the tolerance is {limit:.2g}."
