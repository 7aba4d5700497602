"""Whether a setting that passed its check may be recommended. With no limit typed, it must lose nothing."""

import math
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.devices.spec import has_tf32
from bench_runner.store.settings import baseline_in, is_untrained, setting_of
from bench_runner.verify.basis import DATA_SAMPLES, Basis, InputKind
from bench_runner.verify.checks.agreement import agreement_of
from bench_runner.verify.judging import ROOM_FOR_A_CALL
from bench_runner.verify.texts import has_few_texts, max_wer_for

LOSSLESS_ERROR = 1e-3
TF32_ERROR = 5e-3
LEAST_LABELS = 20
MOST_UPDATE_ROUNDING = 5e-2
_TIE = 1e-5  # Two scores this near, as a share of the top score, are the same to fp32's rounding.
_ROOM = 1.3  # that a suggested limit leaves, since other input gives another error
_FLAGS = {
    "tolerance": "--max-error {:g}",
    "min_snr_db": "--min-snr {:g}dB",
    "min_agreement": "--min-agreement {:.1%}",
    "max_wer": "--max-wer {:.1%}",
}


@dataclass(frozen=True)
class Objection:
    """Why a setting is not recommended, and what would change that: limits of `verify`, or else `remedy`."""

    reason: str
    limits: dict[str, float] | None = None
    remedy: str = ""

    def as_keys(self) -> str:
        """Returns the limits as a sweep's overrides."""
        return " ".join(f"verify.{name}={value:g}" for name, value in (self.limits or {}).items())

    def as_flags(self) -> str:
        """Returns the limits as flags of `tune`."""
        flags = [_FLAGS[name].format(value) for name, value in (self.limits or {}).items()]
        return " ".join(flags).replace(".0%", "%")


def objection_to(row: Row) -> Objection | None:
    """Returns why a verified row's setting may not be recommended, or None if it may."""
    weakness = _weakness_of(row)
    if weakness:
        return weakness
    if row["loss_error"] is not None:  # In training, the check of the gradients and updates is enough.
        return None
    if row.get("text_agreement") is not None:
        return _loss_of_words(row)
    return _loss_of(row)


def limits_for(row: Row) -> dict[str, float]:
    """Returns limits of `verify` that accept the row's setting, with room for other input."""
    if row.get("text_agreement") is not None:
        return {"max_wer": max_wer_for(row)}
    error = _rounded_up(_ROOM * (_error_of(row) or LOSSLESS_ERROR))
    snr_db = row["worst_stem_snr_db"]
    if snr_db is not None:
        return {"min_snr_db": max(1, math.floor(snr_db - 20 * math.log10(_ROOM)))}
    agreement = agreement_of(row)
    if agreement is None or agreement.share == 1 or not _is_on_real_input_and_weights(row):
        return {"tolerance": error}

    worst = min(agreement.share, row["worst_class_agreement"] or 1)
    label_count = row["verified_labels"] or LEAST_LABELS
    sampling_error = 2 * math.sqrt(2 * (1 - worst) * worst / label_count)
    least_agreement = 1 - _ROOM * (1 - worst) - sampling_error
    limits = {"min_agreement": max(0.01, math.floor(100 * least_agreement) / 100)}
    if row["tolerance"] and error > row["tolerance"]:
        limits["tolerance"] = error
    return limits


def _weakness_of(row: Row) -> Objection | None:
    """Returns why the row's check shows too little, if it does."""
    if row["verified_on"] == DATA_SAMPLES:  # which rests on no weights
        return None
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
    """Whether the setting is lossy, and its samples were too few or too alike to show how much."""
    is_lossy = row["config"]["precision"].get("quantize") or (row["relative_error"] or 0) > LOSSLESS_ERROR
    if not is_lossy:
        return False
    if Basis.parse(row["verified_on"]).input is InputKind.ONE_PICTURE:
        return True
    if row.get("text_agreement") is not None:
        return has_few_texts(row)
    if agreement_of(row) is None:
        return False
    label_count = row["verified_labels"] or row["verified_items"] or 0
    return label_count < LEAST_LABELS or row["verified_classes"] == 1


def _loss_of_words(row: Row) -> Objection | None:
    """A few texts that stayed the same say little of the next, unless the logits are as good as the original's."""
    typed = row["config"]["verify"]
    error = row["relative_error"] or 0
    if typed.get("max_wer") or typed.get("tolerance") or error <= _lossless_error(row):
        return None
    return Objection(f"its logits' relative error is {error:.1e}, so other input may get other words", limits_for(row))


def _uses_tf32(row: Row) -> bool:
    """Whether the row's baseline does."""
    return has_tf32(row) and baseline_in(row).setting.precision.tf32 is not False


def _lossless_error(row: Row) -> float:
    return TF32_ERROR if _uses_tf32(row) else LOSSLESS_ERROR


def _loss_of(row: Row) -> Objection | None:
    """Returns what the setting loses that no typed limit allows. Those limits were part of its check."""
    typed = row["config"]["verify"]
    is_generic = row["config"]["model"].get("task") == "generic"
    limits_distance = typed.get("tolerance") or typed.get("min_snr_db") or typed.get("min_cosine")
    limits_labels = typed.get("min_agreement") or (is_generic and typed.get("min_cosine"))
    agreement = agreement_of(row)
    if agreement and agreement.things == "neighbours":  # Any distance that is allowed changes some of them.
        limits_labels = limits_labels or limits_distance
    is_real = _is_on_real_input_and_weights(row)

    tie = TF32_ERROR if _uses_tf32(row) else _TIE
    changes_labels = not limits_labels and _label_gap(row) > tie
    if changes_labels and agreement is not None and is_real:
        return Objection(f"it changes {1 - agreement.share:.2%} of the {agreement.things}", limits_for(row))
    if limits_distance or (limits_labels and is_real):
        return None

    worst_stem_error = 10 ** (-(row["worst_stem_snr_db"] or math.inf) / 20)
    error = max(row["relative_error"] or 0, worst_stem_error)
    most_error = _lossless_error(row)
    if error > most_error:
        return Objection(f"its relative error is {error:.1e}", limits_for(row))
    if _error_of(row) > most_error:
        return Objection(f"its relative error is {row['worst_call_error']:.1e} in one call", limits_for(row))

    must_keep_labels = agreement is not None and not limits_labels and not is_generic
    is_rounded = setting_of(row).precision.computes_in != "fp32"
    is_shown = is_real and (row["verified_labels"] or 0) >= LEAST_LABELS
    if changes_labels or (must_keep_labels and is_rounded and not is_shown):
        remedy = f"Give trained weights, and data with {2 * LEAST_LABELS} samples or more."
        things = agreement.things if agreement else "labels"
        return Objection(f"nothing shows that it keeps the {things} of real input", limits_for(row), remedy)
    return None


def _error_of(row: Row) -> float:
    """Returns the least tolerance that the row's outputs meet. A single call has more room, and in int8 no limit."""
    error = row["relative_error"] or 0.0
    if row["config"]["precision"].get("quantize"):
        return error
    return max(error, (row.get("worst_call_error") or 0.0) / ROOM_FOR_A_CALL)


def _label_gap(row: Row) -> float:
    """Returns `label_gap`. In a row without one, any changed label counts as far from a tie."""
    if row["label_gap"] is not None:
        return row["label_gap"]
    return float((row["label_agreement"] or 1) < 1)


def _is_on_real_input_and_weights(row: Row) -> bool:
    return Basis.parse(row["verified_on"]).input is not InputKind.NOISE and not is_untrained(row)


def _rounded_up(value: float) -> float:
    """Rounds up to one significant digit."""
    unit = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / unit) * unit:.0e}")
