"""How far one result lies from another. Errors are relative and in float64, so tiny outputs are no excuse."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.outputs import is_finite

_BLOCK = 2**22  # elements converted at a time, so that a long track needs no float64 copy


@dataclass
class _Sums:
    error: float = 0.0
    energy: float = 0.0
    absolute: float = 0.0
    largest: float = 0.0
    count: int = 0

    def add(self, ours: Tensor, reference: Tensor) -> None:
        for a, b in zip(_blocks(ours), _blocks(reference), strict=True):
            difference = (a - b).abs_()
            self.error += float(difference.square().sum())
            self.energy += float(b.square().sum())
            self.absolute += float(difference.sum())
            self.largest = max(self.largest, float(difference.max()))
            self.count += len(a)

    @property
    def relative_error(self) -> float:
        """The norm of the difference over that of the reference. Anything but zero is wholly wrong against zero."""
        return math.sqrt(self.error / self.energy) if self.energy else float(self.error > 0)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    flat = _real(tensor).reshape(-1)
    return (flat[start : start + _BLOCK].double() for start in range(0, len(flat), _BLOCK))


def _error(ours: Tensor, reference: Tensor) -> float:
    if not (reference.is_floating_point() or reference.is_complex()):
        return float((ours != reference).double().mean()) if reference.numel() else 0.0
    sums = _Sums()
    sums.add(ours, reference)
    return sums.relative_error


def _compare(ours: Sequence[Tensor], reference: Sequence[Tensor], as_one: bool) -> dict[str, Any]:
    """The error is that of the worst tensor, or with `as_one` that of all together."""
    shapes = [[list(tensor.shape) for tensor in side] for side in (ours, reference)]
    if shapes[0] != shapes[1]:
        return {"problem": f"The result has shape {str(shapes[0])[:200]}, and eager fp32's has {str(shapes[1])[:200]}."}
    if not is_finite(reference):
        raise ValueError("Even in eager fp32, the result holds NaN or infinity on the verification input.")
    if not is_finite(ours):
        return {"problem": "The result holds NaN or infinity on the verification input."}
    sums = _Sums()
    for pair in zip(ours, reference, strict=True):
        sums.add(*pair)
    if not sums.count:
        raise ValueError("The model's result holds no numbers to compare.")
    filled = [_real(tensor) for tensor in ours if tensor.numel()]
    return {
        "problem": None,
        "relative_error": sums.relative_error if as_one else max(map(_error, ours, reference)),
        "max_abs_diff": sums.largest,
        "mean_abs_diff": sums.absolute / sums.count,
        "output_min": min(float(tensor.min()) for tensor in filled),
        "output_max": max(float(tensor.max()) for tensor in filled),
    }


def compare_results(ours: dict[str, list[Tensor]], reference: dict[str, list[Tensor]], task: str) -> dict[str, Any]:
    """The verification's columns, and a `problem` if the two cannot even be compared."""
    if "loss" in ours:
        # Gradients count as one vector, since some, such as a bias's before a norm, are nothing but rounding.
        loss = _compare(ours["loss"], reference["loss"], as_one=True)
        if loss["problem"]:
            return loss
        return _compare(ours["gradients"], reference["gradients"], as_one=True) | {"loss_error": loss["relative_error"]}
    values = _compare(ours["outputs"], reference["outputs"], as_one=False)
    if values["problem"]:
        return values
    main, wanted = ours["main"][0], reference["main"][0]
    if task == "separation" and (error := _error(main, wanted)):
        values["snr_db"] = -20 * math.log10(error)
    elif task in ("classification", "segmentation"):
        if main.is_floating_point() and main.dim() > 1:
            main, wanted = main.argmax(1), wanted.argmax(1)
        values["label_agreement"] = float((main == wanted).double().mean())
    return values
