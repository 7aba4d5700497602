"""How far a lossy setting may lie from the reference, in the terms of its task."""

import math
from dataclasses import dataclass, replace

from bench_runner.config.config import Config
from bench_runner.protocol import OutputComparison

# Labels can agree by luck, and a cosine is blind to scale, so by default every output must also be this near.
INT8_TOLERANCE = 0.3


@dataclass(frozen=True)
class TaskLimits:
    tolerance: float = math.inf  # the relative error of each output
    min_agreement: float | None = None
    min_snr_db: float | None = None
    min_cosine: float | None = None
    forgives_ties: bool = False

    def shortfall(self, compared: OutputComparison) -> str | None:
        """Which limit is missed, if one is. The worst class and the worst stem must meet theirs too."""
        findings, columns = compared["findings"], compared["columns"]
        for name, finding in findings.items():
            if finding["obstacle"]:
                return f"The {name} {finding['obstacle']}."
        if "cosine_similarity" not in columns:
            return "The model's main output could not be told from the others. Name it with model.output."
        if least := self.min_agreement:
            if "label_agreement" not in columns:
                return "verify.min_agreement needs labels, and the main output holds no scores. Set model.task."
            suffix, ties = ("_with_ties", " or are a near tie there") if self.forgives_ties else ("", "")
            for name, whose in (("label_agreement", "the"), ("worst_class_agreement", "one class's")):
                if (agreed := columns[name + suffix]) < least:
                    return f"{agreed:.1%} of {whose} labels agree with eager fp32's{ties}, and {least:.1%} must."
        for name, what in (("snr_db", "The output"), ("worst_stem_snr_db", "One stem")):
            if (least := self.min_snr_db) and (snr := columns.get(name, math.inf)) < least:
                return f"{what} has an SNR of {snr:.1f} dB against eager fp32's, and needs {least:.1f} dB."
        if (least := self.min_cosine) and (cosine := columns["cosine_similarity"]) < least:
            return f"The output has a cosine similarity of {cosine:.4f} to eager fp32's, and needs {least:.4f}."
        for name, finding in findings.items():
            if (error := finding["error"]) > self.tolerance:
                return (
                    f"The {name} differs from eager fp32's by {error:.2g}, and the tolerance is {self.tolerance:.2g}."
                )
        return None


def limits_of(config: Config) -> TaskLimits:
    """The user's. int8 keeps each default whose kind the user has not limited: labels, or the distance of numbers."""
    verify, task = config.verify, config.model.task_name
    typed = TaskLimits(verify.tolerance or math.inf, verify.min_agreement, verify.min_snr_db, verify.min_cosine)
    if not config.precision.quantize:
        return typed
    limits_distance = verify.tolerance or verify.min_snr_db
    limits = typed if limits_distance else replace(typed, tolerance=INT8_TOLERANCE)
    if task == "separation":
        return limits if limits_distance else replace(limits, min_snr_db=30.0)
    if task == "generic":
        return limits if limits_distance or verify.min_cosine else replace(limits, min_cosine=0.99)
    return limits if verify.min_agreement else replace(limits, min_agreement=0.98, forgives_ties=True)
