"""Decides what the differences from eager fp32 mean."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from bench_runner.protocol import Discrepancy, Findings

_OWN_NOISE_FACTOR = 3
_JITTER_SHARE = 0.2  # of the tolerance
_JITTERS = 2
_SENSITIVITY_FACTORS = {"layer": 3.0}  # The worst of many layers lies further out than their sum does.
_SENSITIVITY_FACTOR = 2.0
_LEAST_FOR_A_LAYER = 0.02  # A ReLU that rounding flips moves a small layer's gradient by this much.
_LEAST_FOR_AN_UPDATE = 1e-3  # Adding it to a weight rounds it.
_USELESS = 1.0  # a tolerance that even a result of zero would meet


@dataclass(frozen=True)
class Judgement:
    limits: dict[str, float]  # the tolerance of each finding
    problem: str | None = None
    is_unstable: bool = False
    awkward: Collection[str] = ()  # the findings on awkward inputs, which may well be too sensitive to tell anything
    own: Findings = field(default_factory=dict)  # eager fp32's against itself, if that was needed

    @property
    def unchecked(self) -> list[str]:
        """What rounding alone changes so much that its check could not have failed."""
        return [name for name, limit in self.limits.items() if limit >= _USELESS and name not in self.awkward]


def judge(
    findings: Findings,
    tolerance: float,
    is_rounded: bool,
    widened: Collection[str],
    repeat: Callable[[], Findings],
    jittered: Callable[[float, int], Findings],
) -> Judgement:
    """`repeat` and `jittered` give eager fp32's findings against itself, the latter with its weights moved by a share.

    The kinds in `widened` get the room that such jitter shows them to need.
    """
    limits = {name: _limit(finding, tolerance, is_rounded) for name, finding in findings.items()}
    exceeded = [name for name, finding in findings.items() if finding["error"] > limits[name]]
    judgement = Judgement(limits, awkward=[name for name, one in findings.items() if one["kind"] == "awkward"])
    if not exceeded:
        return judgement

    own = repeat()
    wrong = [name for name in exceeded if not _is_own_noise(findings[name], own.get(name), limits[name])]
    if not wrong:
        return replace(judgement, is_unstable=True, own=own)

    if all(findings[name]["kind"] in widened for name in wrong):
        controls = [jittered(_JITTER_SHARE * tolerance, seed) for seed in range(_JITTERS)]
        for name, finding in findings.items():
            if finding["kind"] in widened:
                factor = _SENSITIVITY_FACTORS.get(finding["kind"], _SENSITIVITY_FACTOR)
                limits[name] += factor * max(control[name]["error"] if name in control else 0.0 for control in controls)
    if failed := [name for name in wrong if findings[name]["error"] > limits[name]]:
        return replace(judgement, problem=_describe(failed, findings, limits), own=own)
    return replace(judgement, is_unstable=any(findings[name]["error"] > limits[name] for name in exceeded), own=own)


def _limit(finding: Discrepancy, tolerance: float, is_rounded: bool) -> float:
    if finding["kind"] == "layer":
        return max(tolerance, _LEAST_FOR_A_LAYER)
    if finding["kind"] == "update":
        return max(tolerance, _LEAST_FOR_AN_UPDATE)
    if finding["kind"] == "labels" and is_rounded and finding["count"] > 2:
        return float(tolerance + 1 / finding["count"])  # Among a few labels, one near tie is a large share.
    return tolerance


def _is_own_noise(finding: Discrepancy, own: Discrepancy | None, limit: float) -> bool:
    if own is None or (finding["obstacle"] and not own["obstacle"]):
        return False
    return bool(own["error"] > limit or finding["error"] <= _OWN_NOISE_FACTOR * own["error"])


def _describe(failed: list[str], findings: Findings, limits: dict[str, float]) -> str:
    """Outputs come before the gradients that follow from them, and a layer says more than all of them together."""
    name = failed[0]
    layers = [one for one in failed if findings[one]["kind"] == "layer"]
    if name == "gradient" and layers:
        name = max(layers, key=lambda one: findings[one]["error"])
    finding, limit = findings[name], limits[name]
    if math.isinf(finding["error"]):
        text = f"The {name} {finding['obstacle']}."
    elif finding["kind"] == "labels":
        text = f"The {name} differs from eager fp32's in {finding['error']:.2%} of its values, and {limit:.2%} may."
    else:
        text = (
            f"The {name} differs from eager fp32's by a relative error of {finding['error']:.2g}, "
            f"and the tolerance is {limit:.2g}."
        )
    others = [one for one in failed if one != name and findings[one]["kind"] in ("output", "labels")]
    return text + (f" Also wrong: the {', the '.join(others[:3])}{', and more' * (len(others) > 3)}." if others else "")
