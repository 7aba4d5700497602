"""Grades a check that found no fault, by how much of the model it could have found one in."""

from collections.abc import Mapping, Sequence

from bench_runner.core.row import CheckOutcome, Row
from bench_runner.verify.judging import GRADIENT
from bench_runner.verify.loss import MOST_UPDATE_ROUNDING
from bench_runner.verify.result import Verification
from bench_runner.verify.tolerances import TOLERANCES

HIDDEN_EFFECT = TOLERANCES["fp32"]  # below which no precision's check would see a layer
MOST_HIDDEN_SHARE = 0.01
_MOST_NAMED = 3
_FROM_BEST_TO_WORST: tuple[CheckOutcome, ...] = ("passed", "partial", "loss_only", "blind")


def grade_coverage(
    figures: Row,
    layers: Mapping[str, Sequence[float]],
    has_stand_in_weights: bool,
    output_limit: float = HIDDEN_EFFECT,
    unchecked: Sequence[str] = (),
) -> Verification:
    """Returns the worst outcome that any gap in the check calls for, with a warning for each gap.

    `layers` has each layer's effect on the output and its parameters. `unchecked` names the findings that could not
    have failed.
    """
    effects = {name: effect for name, (effect, _) in layers.items()}
    sizes = {name: size for name, (_, size) in layers.items()}

    def share_of(names: Sequence[str]) -> float:
        return sum(sizes[name] for name in names) / max(1, sum(sizes.values()))

    # With trained weights, a layer that shows too little to be checked also matters too little to do harm.
    least_effect = output_limit if has_stand_in_weights else HIDDEN_EFFECT
    unseen = [name for name, effect in effects.items() if effect <= least_effect]
    gaps: list[tuple[CheckOutcome, str]] = []
    if unseen:
        hidden = [name for name in unseen if effects[name] <= HIDDEN_EFFECT]
        is_blind = has_stand_in_weights and share_of(hidden) > MOST_HIDDEN_SHARE
        faintest = _first_few(sorted(unseen, key=effects.__getitem__))
        warning = (
            f"The check cannot see {len(unseen)} of {len(layers)} layers, which hardly change the output: {faintest}."
        )
        if has_stand_in_weights:
            warning += " Trained weights would settle it: give model.checkpoint."
        gaps.append(("blind" if is_blind else "partial", warning))

    rounding = figures.get("update_rounding") or 0
    if rounding > MOST_UPDATE_ROUNDING:
        gaps.append(("partial", f"bf16 weights are too coarse for these updates, and change them by {rounding:.0%}."))

    if GRADIENT in unchecked:
        warning = "The gradients were not verified: rounding alone changes them too much in this model."
        gaps.append(("loss_only", warning))
    elif unchecked:
        gaps.append(("partial", f"Rounding alone changes these too much to check them: the {_first_few(unchecked)}."))

    outcomes: list[CheckOutcome] = ["passed", *(outcome for outcome, _ in gaps)]
    return Verification(
        max(outcomes, key=_FROM_BEST_TO_WORST.index),
        figures | {"verified_share": 1 - share_of(unseen), "unseen_layers": unseen or None},
        warnings=[warning for _, warning in gaps],
    )


def _first_few(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        return f"{listed} and {len(names) - _MOST_NAMED} more"
    return listed
