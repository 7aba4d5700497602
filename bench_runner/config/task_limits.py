"""How far a lossy setting may lie from the reference, in the terms of its task."""

import math
from dataclasses import dataclass

from bench_runner.config.config import Config
from bench_runner.protocol import Compared

# Labels can agree by luck, and a cosine is blind to scale, so by default every output must also be this near.
INT8_TOLERANCE = 0.3


@dataclass(frozen=True)
class TaskLimits:
    tolerance: float = math.inf  # the relative error of each output
    min_agreement: float | None = None
    min_snr_db: float | None = None
    min_cosine: float | None = None
    forgives_ties: bool = False

    def shortfall(self, compared: Compared) -> str | None:
        """Which limit is missed, if one is."""
        findings, columns = compared["findings"], compared["columns"]
        for name, finding in findings.items():
            if finding["obstacle"]:
                return f"The {name} {finding['obstacle']}."
        agreement = "label_agreement_with_ties" if self.forgives_ties else "label_agreement"
        if (least := self.min_agreement) and (agreed := columns[agreement]) < least:
            ties = " or are a near tie there" * self.forgives_ties
            return f"{agreed:.1%} of the labels agree with eager fp32's{ties}, and {least:.1%} must."
        if (least := self.min_snr_db) and (snr := columns.get("snr_db", math.inf)) < least:
            return f"The output has an SNR of {snr:.1f} dB against eager fp32's, and needs {least:.1f} dB."
        if (least := self.min_cosine) and (cosine := columns["cosine_similarity"]) < least:
            return f"The output has a cosine similarity of {cosine:.4f} to eager fp32's, and needs {least:.4f}."
        for name, finding in findings.items():
            if (error := finding["error"]) > self.tolerance:
                return (
                    f"The {name} differs from eager fp32's by {error:.2g}, and the tolerance is {self.tolerance:.2g}."
                )
        return None


def limits_of(config: Config) -> TaskLimits:
    """The user's, or else int8's defaults."""
    verify = config.verify
    if verify.has_task_limits or verify.tolerance:
        return TaskLimits(verify.tolerance or math.inf, verify.min_agreement, verify.min_snr_db, verify.min_cosine)
    if config.model.task_name == "separation":
        return TaskLimits(INT8_TOLERANCE, min_snr_db=30.0)
    if config.model.task_name == "generic":
        return TaskLimits(INT8_TOLERANCE, min_cosine=0.99)
    return TaskLimits(INT8_TOLERANCE, min_agreement=0.98, forgives_ties=True)
