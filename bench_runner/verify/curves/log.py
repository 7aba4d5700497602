"""Takes a training run's curves, inside the process that trains. Agents import this, so it needs only torch."""

import ctypes
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bench_runner.verify.curves.curves import DISTANCE, GRADIENT_NORM, LOSS, WEIGHT_NORM, TrainingRun

_FIRST_STEPS = 10  # at each of which the weights are read. Later, they are read at every tenth.
_MOST_KEPT_WEIGHTS = 2**20  # of the first ones, for the distance
_MOST_DIGESTED_VALUES = 2**14  # of one tensor


class CurveLog:
    """Values stay on their device until `run`, so that taking them adds no wait."""

    def __init__(self) -> None:
        self.steps = 0
        self._weights: dict[Tensor, tuple[int, Tensor]] = {}  # the stride of the kept rows, and their first values
        self._losses: list[Tensor] = []  # of the present step
        self._curves: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        self._data: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def follow(self, weights: Iterable[Tensor]) -> None:
        """Adds weights that are trained, before their first update."""
        new = [weight for weight in weights if weight not in self._weights]
        stride = math.ceil(sum(weight.numel() for weight in new) / _MOST_KEPT_WEIGHTS) or 1
        for weight in new:
            self._weights[weight] = (stride, _rows(weight, stride).clone())

    def note_data(self, source: str, digest: str) -> None:
        self._data[source].append((self.steps + 1, digest))

    def note_loss(self, loss: Tensor) -> None:
        """A step's loss is the sum of those of its backward passes."""
        self._losses.append(loss.detach().float().sum())

    def note_gradients(self) -> None:
        """Reads the gradients that the present step's update uses, after any clipping."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if gradients and _reads_weights(self.steps + 1):
            self._curves[GRADIENT_NORM].append((self.steps + 1, _norm(gradients)))

    def end_step(self) -> None:
        """Is called after the update."""
        self.steps += 1
        self._curves[LOSS].append((self.steps, _total(self._losses)))
        self._losses = []
        if self._weights and _reads_weights(self.steps):
            moves = [
                _rows(weight, stride) - first.to(weight.device) for weight, (stride, first) in self._weights.items()
            ]
            self._curves[WEIGHT_NORM].append((self.steps, _norm(list(self._weights))))
            self._curves[DISTANCE].append((self.steps, _norm(moves)))

    def run(self) -> TrainingRun:
        curves = {name: [(step, value.item()) for step, value in curve] for name, curve in self._curves.items()}
        return TrainingRun(curves, dict(self._data)).first(self.steps)


def digest_of(tensors: Iterable[Tensor]) -> str:
    """Returns a digest of tensors' shapes, and of values spread over each. It waits for a GPU's tensor."""
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        if tensor.is_nested or tensor.layout != torch.strided:
            continue
        digest.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
        stride = tensor.numel() // _MOST_DIGESTED_VALUES | 1  # An even one would meet the same column of each row.
        values = tensor.detach().reshape(-1)[::stride].cpu().clone(memory_format=torch.contiguous_format)
        digest.update(ctypes.string_at(values.data_ptr(), values.nbytes))
    return digest.hexdigest()


def jitter_weights(weights: Iterable[Tensor], share: float, seed: int) -> None:
    """Moves each weight by up to that share of itself, as rounding would. It draws on no shared generator."""
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        noise = torch.rand(weight.shape, generator=generator, device="cpu", dtype=torch.float32) * 2 - 1
        weight.data.add_(weight.data * noise.to(weight.device), alpha=share)


def _reads_weights(step: int) -> bool:
    return step <= _FIRST_STEPS or step % _FIRST_STEPS == 0


def _rows(weight: Tensor, stride: int) -> Tensor:
    """Rows are the same values in any memory layout."""
    return torch.atleast_1d(weight.detach())[::stride]


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    values = [x.coalesce().values() if x.is_sparse else x.detach() for x in tensors]
    squares = [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float64)) ** 2 for x in values]
    return _total(squares).sqrt()


def _total(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([value.to(values[0].device) for value in values]).sum()
