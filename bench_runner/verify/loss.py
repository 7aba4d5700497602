"""Whether a setting that passed its check may be recommended. With no limit typed, it must lose nothing."""

import math
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.devices.spec import has_tf32
from bench_runner.store.settings import baseline_in, is_untrained, setting_of

LOSSLESS_ERROR, TF32_ERROR = 1e-3, 5e-3
LEAST_LABELS = 20
MOST_UPDATE_ROUNDING = 5e-2
ONE_PICTURE = "views of one picture"  # starts `verified_on`
_TIE = 1e-5  # Two scores this near, as a share of the top score, are the same to fp32's rounding.
_ROOM = 1.3  # that a suggested limit leaves, since other input gives another error
_FLAGS = {"tolerance": "--max-error {:g}", "min_snr_db": "--min-snr {:g}dB", "min_agreement": "--min-agreement {:.1%}"}


@dataclass(frozen=True)
class Objection:
    """Why a setting is not recommended, and what would change that: limits of `verify`, or else `remedy`."""

    reason: str
    limits: dict[str, float] | None = None
    remedy: str = ""

    def as_keys(self) -> str:
        return " ".join(f"verify.{name}={value:g}" for name, value in (self.limits or {}).items())

    def as_flags(self) -> str:
        return " ".join(_FLAGS[name].format(value) for name, value in (self.limits or {}).items()).replace(".0%", "%")


def objection_to(row: Row) -> Objection | None:
    """For a row that was verified."""
    return weakness_of(row) or (None if row["loss_error"] is not None else loss_of(row))


def weakness_of(row: Row) -> Objection | None:
    if row["verification"] == "loss_only":
        remedy = "Verify it on trained weights and real input, or with a larger batch."
        return Objection("only its loss could be verified, not its gradients", remedy=remedy)
    if (row["update_rounding"] or 0) > MOST_UPDATE_ROUNDING:
        return Objection("its weights are too coarse to hold the updates", remedy="Use precision=amp_bf16.")
    is_partial = row["verification"] == "partial"
    if is_partial and is_untrained(row):
        return Objection("its check is partial, on untrained weights", remedy="Give model.checkpoint.")
    if (is_partial or row["config"]["verify"].get("min_agreement")) and _has_few_samples(row):
        return Objection("it was checked on too few samples", remedy=f"Give data with {2 * LEAST_LABELS} or more.")
    return None


def _has_few_samples(row: Row) -> bool:
    config = row["config"]
    is_lossy = config["precision"].get("quantize") or (row["relative_error"] or 0) > LOSSLESS_ERROR
    if not is_lossy or row["label_agreement"] is None:
        return bool(is_lossy and row["verified_on"].startswith(ONE_PICTURE))
    is_few = (row["verified_labels"] or row["verified_items"] or 0) < LEAST_LABELS
    return is_few or row["verified_classes"] == 1 or row["verified_on"].startswith(ONE_PICTURE)


def loss_of(row: Row) -> Objection | None:
    """What it loses that no typed limit allows. Those limits were part of its check."""
    typed = row["config"]["verify"]
    in_tf32 = has_tf32(row) and baseline_in(row).setting.precision.tf32 is not False
    error = max(row["relative_error"] or 0, 10 ** (-(row["worst_stem_snr_db"] or math.inf) / 20))
    is_real = "noise" not in row["verified_on"] and not is_untrained(row)
    is_generic = row["config"]["model"].get("task") == "generic"
    limits_distance = typed.get("tolerance") or typed.get("min_snr_db") or typed.get("min_cosine")
    limits_labels = typed.get("min_agreement") or (is_generic and typed.get("min_cosine"))
    has_labels = row["label_agreement"] is not None and not limits_labels
    gap = row["label_gap"] if row["label_gap"] is not None else float((row["label_agreement"] or 1) < 1)
    changes_labels = gap > (TF32_ERROR if in_tf32 else _TIE) and not limits_labels
    if changes_labels and has_labels and is_real:
        return Objection(f"it changes {1 - row['label_agreement']:.2%} of the labels", limits_for(row))
    if limits_distance or (limits_labels and is_real):
        return None
    if error > (TF32_ERROR if in_tf32 else LOSSLESS_ERROR):
        return Objection(f"its relative error is {error:.1e}", limits_for(row))
    is_rounded = setting_of(row).precision.computes_in != "fp32"
    is_shown = is_real and (row["verified_labels"] or 0) >= LEAST_LABELS
    if changes_labels or (has_labels and is_rounded and not is_shown and not is_generic):
        remedy = f"Give trained weights, and data with {2 * LEAST_LABELS} samples or more."
        return Objection("nothing shows that it keeps the labels of real input", limits_for(row), remedy)
    return None


def limits_for(row: Row) -> dict[str, float]:
    """Those that take the row's setting, with room for other input."""
    is_real = "noise" not in row["verified_on"] and not is_untrained(row)
    error, agreement = _rounded_up(_ROOM * (row["relative_error"] or LOSSLESS_ERROR)), row["label_agreement"]
    if (snr := row["worst_stem_snr_db"]) is not None:
        return {"min_snr_db": max(1, math.floor(snr - 20 * math.log10(_ROOM)))}
    if agreement is None or agreement == 1 or not is_real:
        return {"tolerance": error}
    least, count = min(agreement, row["worst_class_agreement"] or 1), row["verified_labels"] or LEAST_LABELS
    doubt = 2 * math.sqrt(2 * (1 - least) * least / count)
    limits = {"min_agreement": max(0.01, math.floor(100 * (1 - _ROOM * (1 - least) - doubt)) / 100)}
    is_beyond_its_check = row["tolerance"] and error > row["tolerance"]
    return limits | {"tolerance": error} if is_beyond_its_check else limits


def _rounded_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / unit) * unit:.0e}")
