"""How far a lossy setting may lie from the reference, in the terms of its task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.protocol import Findings, OutputComparison
from bench_runner.verify.checks.agreement import LEAST_EMBEDDINGS, Things, agreement_of

# Labels can agree by luck, and a cosine is blind to scale, so by default every output must also be this near.
INT8_TOLERANCE = 0.3
_INT8_SNR_DB = 30.0
_INT8_COSINE = 0.99
_INT8_AGREEMENTS: dict[Things, float] = {"labels": 0.98, "neighbours": 0.85, "boxes": 0.9}
_NOTHING_TO_AGREE = (
    f"verify.min_agreement needs labels, detected boxes or the embeddings of {LEAST_EMBEDDINGS} different items, and "
    "the output has none of them. Give more real input, or set model.task."
)


@dataclass(frozen=True)
class TaskLimits:
    tolerance: float = math.inf  # the relative error of each output
    min_agreement: float | None = None
    min_snr_db: float | None = None
    min_cosine: float | None = None
    forgives_ties: bool = False  # whether a label counts as right if the reference scores it nearly as high
    has_default_cosine: bool = False  # which gives way to a measure of the task

    def for_measures(self, columns: Mapping[str, object]) -> "TaskLimits":
        """Returns the limits for a model with those measures, since only its output shows what kind it is."""
        agreement = agreement_of(columns)
        if not (self.has_default_cosine and agreement) or agreement.things == "labels":
            return self
        least = self.min_agreement or _INT8_AGREEMENTS[agreement.things]
        return replace(self, min_agreement=least, min_cosine=None, has_default_cosine=False)

    def shortfall(self, compared: OutputComparison) -> str | None:
        """Describes the first limit that is missed, if one is. The worst class and stem must meet theirs too."""
        findings = compared["findings"]
        columns = compared["columns"]
        obstacle = _first_obstacle(findings)
        if obstacle:
            return obstacle
        if "cosine_similarity" not in columns:
            return "The model's main output could not be told from the others. Name it with model.output."
        limits = self.for_measures(columns)
        return (
            limits._missed_agreement(columns)
            or limits._missed_snr(columns)
            or limits._missed_cosine(columns)
            or limits._missed_tolerance(findings)
        )

    def missed_by_numbers(self, findings: Findings) -> str | None:
        """Like `shortfall`, for outputs that have no measure of their task."""
        return _first_obstacle(findings) or self._missed_tolerance(findings)

    def _missed_agreement(self, columns: Figures) -> str | None:
        least = self.min_agreement
        if not least:
            return None
        agreement = agreement_of(columns)
        if not agreement:
            return _NOTHING_TO_AGREE
        if agreement.things == "labels":
            return self._missed_labels(columns, least)
        if agreement.share < least:
            return f"{agreement} with eager fp32's, and {least:.1%} must."
        return None

    def _missed_labels(self, columns: Figures, least: float) -> str | None:
        or_ties = " or are a near tie there" if self.forgives_ties else ""
        for name, whose in (("label_agreement", "the"), ("worst_class_agreement", "one class's")):
            agreement = columns[f"{name}_with_ties" if self.forgives_ties else name]
            if agreement < least:
                return f"{agreement:.1%} of {whose} labels agree with eager fp32's{or_ties}, and {least:.1%} must."
        return None

    def _missed_snr(self, columns: Figures) -> str | None:
        for name, what in (("snr_db", "The output"), ("worst_stem_snr_db", "One stem")):
            snr_db = columns.get(name, math.inf)
            if self.min_snr_db and snr_db < self.min_snr_db:
                return f"{what} has an SNR of {snr_db:.1f} dB against eager fp32's, and needs {self.min_snr_db:.1f} dB."
        return None

    def _missed_cosine(self, columns: Figures) -> str | None:
        cosine = columns["cosine_similarity"]
        if self.min_cosine and cosine < self.min_cosine:
            return (
                f"The output has a cosine similarity of {cosine:.4f} to eager fp32's, and needs {self.min_cosine:.4f}."
            )
        return None

    def _missed_tolerance(self, findings: Findings) -> str | None:
        for name, finding in findings.items():
            error = finding["error"]
            if error > self.tolerance and finding["kind"] != "call":  # A loss is that of all calls together.
                return (
                    f"The {name} differs from eager fp32's by {error:.2g}, and the tolerance is {self.tolerance:.2g}."
                )
        return None


def _first_obstacle(findings: Findings) -> str | None:
    for name, finding in findings.items():
        if finding["obstacle"]:
            return f"The {name} {finding['obstacle']}."
    return None


def limits_of(config: Config) -> TaskLimits:
    """Returns the user's limits.

    int8 also keeps each default whose kind the user has not limited: labels, or the distance of numbers.
    """
    verify = config.verify
    limits = TaskLimits(
        tolerance=verify.tolerance or math.inf,
        min_agreement=verify.min_agreement,
        min_snr_db=verify.min_snr_db,
        min_cosine=verify.min_cosine,
    )
    if not config.precision.quantize:
        return limits

    limits_distance = verify.tolerance or verify.min_snr_db
    if not limits_distance:
        limits = replace(limits, tolerance=INT8_TOLERANCE)
    task = config.model.task_name
    if task == "separation":
        if not limits_distance:
            limits = replace(limits, min_snr_db=_INT8_SNR_DB)
    elif task == "generic":
        if not (limits_distance or verify.min_cosine):
            limits = replace(limits, min_cosine=_INT8_COSINE, has_default_cosine=True)
    elif not verify.min_agreement:
        limits = replace(limits, min_agreement=_INT8_AGREEMENTS["labels"], forgives_ties=True)
    return limits
