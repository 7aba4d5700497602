"""Takes a training run's curves, inside the process that trains. Agents import this, so it needs only torch."""

import ctypes
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bench_runner.verify.curves.curves import DISTANCE, GRADIENT_NORM, GROWTH, LOSS, UPDATE_NORM, TrainingRun

_FIRST_STEPS = 10  # at each of which the weights are read. Later, they are read at every tenth.
_MOST_READ_WEIGHTS = 2**20
_MOST_DIGESTED_VALUES = 2**14  # of one tensor


class CurveLog:
    """Values stay on their device until `run`, so that taking them adds no wait.

    Of a large model, only rows that are spread over each weight are read.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._strides: dict[Tensor, int] = {}  # of the rows that are read, for each weight
        self._first_weights: list[Tensor] = []
        self._last_weights: list[Tensor] = []  # as they were last read
        self._losses: list[Tensor] = []  # of the present step
        self._gradient_norms: list[Tensor] = []  # likewise
        self._curves: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        self._data: dict[str, list[tuple[int, str]]] = defaultdict(list)

    def follow(self, weights: Iterable[Tensor]) -> None:
        """Adds weights that are trained, before their first update."""
        new = [weight for weight in dict.fromkeys(weights) if weight not in self._strides]
        if not new:
            return
        stride = math.ceil(sum(weight.numel() for weight in new) / _MOST_READ_WEIGHTS) or 1
        self._strides |= dict.fromkeys(new, stride)
        values = _joined([_rows(weight, stride) for weight in new])
        self._first_weights.append(values)
        self._last_weights.append(values)

    def note_data(self, source: str, digest: str) -> None:
        self._data[source].append((self.steps + 1, digest))

    def note_loss(self, loss: Tensor) -> None:
        """A step's loss is the sum of those of its backward passes."""
        self._losses.append(loss.detach().float().sum())

    def note_gradients(self, weights: Iterable[Tensor] | None = None, scale: Tensor | None = None) -> None:
        """Reads the gradients that an update is about to use, after any clipping. Default: those of all weights.

        `scale` is a loss scale that they still hold, as a fused optimizer's `grad_scale`.
        """
        if not _reads_weights(self.steps + 1):
            return
        if weights is None:
            weights = self._strides
        gradients = [_rows(weight.grad, self._strides[weight]) for weight in weights if weight.grad is not None]
        if not gradients:
            return
        norm = _norm(_joined(gradients))
        if scale is not None:
            norm = norm / scale.to(norm.device).reshape(())
        self._gradient_norms.append(norm)

    def end_step(self) -> None:
        """Is called after the update."""
        self.steps += 1
        self._note(LOSS, _joined(self._losses or [torch.zeros(())]).sum())
        if self._gradient_norms:
            self._note(GRADIENT_NORM, _norm(_joined(self._gradient_norms)))
        self._losses = []
        self._gradient_norms = []
        if self._strides and _reads_weights(self.steps):
            weights = _joined([_rows(weight, stride) for weight, stride in self._strides.items()])
            self._note(UPDATE_NORM, _norm(weights - _joined(self._last_weights).to(weights.device)))
            first = _joined(self._first_weights).to(weights.device)
            move = weights - first
            self._note(DISTANCE, _norm(move))
            self._note(GROWTH, (move * first).sum() / _norm(first))
            self._last_weights = [weights]

    def run(self) -> TrainingRun:
        curves = {name: [(step, value.item()) for step, value in curve] for name, curve in self._curves.items()}
        return TrainingRun(curves, dict(self._data)).first(self.steps)

    def _note(self, curve: str, value: Tensor) -> None:
        self._curves[curve].append((self.steps, value))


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
        if weight.is_floating_point() or weight.is_complex():
            noise = torch.rand(weight.shape, generator=generator, device="cpu", dtype=torch.float32) * 2 - 1
            weight.data.add_(weight.data * noise.to(weight.device), alpha=share)


def _reads_weights(step: int) -> bool:
    return step <= _FIRST_STEPS or step % _FIRST_STEPS == 0


def _rows(tensor: Tensor, stride: int) -> Tensor:
    """Rows are the same values in any memory layout."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        rows = torch.arange(0, len(tensor), stride, device=tensor.device)
        return tensor.index_select(0, rows).to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if stride == 1 or not tensor.dim():
        return tensor
    return tensor[::stride]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a copy of all values, as one vector in fp32."""
    device = tensors[0].device
    return torch.cat([tensor.reshape(-1).to(device, torch.float32) for tensor in tensors])


def _norm(values: Tensor) -> Tensor:
    """On a CPU, `sum` adds in pairs, and so loses less than `vector_norm` does."""
    return values.square().sum().sqrt()
