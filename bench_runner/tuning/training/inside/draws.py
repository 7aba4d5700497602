"""The random numbers of a script: whether a run draws the baseline's, and other dropout masks for a replica."""

import hashlib
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MOST_STATES = 20_000  # of 5 kB each


def generator_digests() -> dict[str, str]:
    """Returns the state of each generator that may shuffle or augment the data later."""
    states: dict[str, object] = {"torch": _as_bytes(torch.get_rng_state()), "Python": hash(random.getstate()[1])}
    if "numpy.random" in sys.modules:
        _, words, position, *_ = sys.modules["numpy.random"].get_state()
        states["NumPy"] = (words[:4].tolist(), position)
    return {name: hashlib.blake2b(repr(state).encode(), digest_size=8).hexdigest() for name, state in states.items()}


def _as_bytes(state: Tensor) -> bytes:
    """The seed, the position and the first words tell the rest."""
    return bytes(state[:64].tolist())


class RecordedDraws:
    """Notes where each trained call of the baseline leaves torch's generator."""

    def __init__(self) -> None:
        self._calls = 0
        self._states: dict[int, Tensor] = {}  # by the number of a call that drew
        self._has_drawn_on_gpu = False

    @property
    def has_drawn(self) -> bool:
        return bool(self._states) or self._has_drawn_on_gpu

    def around(self, call: Callable[[], Any]) -> Any:
        self._calls += 1
        before = torch.get_rng_state()
        offset = _gpu_offset()
        output = call()
        after = torch.get_rng_state()
        self._has_drawn_on_gpu |= _gpu_offset() != offset
        if len(self._states) < _MOST_STATES and not torch.equal(before, after):
            self._states[self._calls] = after
        return output

    def save(self, file: Path) -> None:
        torch.save(self._states, file)


class OtherDraws:
    """Has each trained call draw other numbers, and then leave the generator as the baseline's call did.

    The order of the data thus stays the baseline's.
    """

    def __init__(self, file: Path, seed: int) -> None:
        self._file = file
        self._random = random.Random(seed)
        self._calls = 0
        self._states: dict[int, Tensor] = {}

    def around(self, call: Callable[[], Any]) -> Any:
        self._calls += 1
        if self._calls == 1:
            self._states = torch.load(self._file, weights_only=True)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(self._random.getrandbits(62))
        if self._calls not in self._states:
            return call()
        torch.default_generator.manual_seed(self._random.getrandbits(62))
        output = call()
        torch.set_rng_state(self._states[self._calls])
        return output


def _gpu_offset() -> int | None:
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.default_generators[torch.cuda.current_device()].get_offset()
