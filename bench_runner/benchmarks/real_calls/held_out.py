"""Shares the real calls out among calibration, screening and the check, so that none is judged on what made it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from bench_runner.benchmarks.real_calls.sample import RealCall, RealCalls
from bench_runner.config.config import Config
from bench_runner.core.spreading import spread
from bench_runner.models.examples.resizing import jittered
from bench_runner.protocol import SampleSet

_MANY_ITEMS = 128
_FEW_ITEMS = 16  # in a look at a setting that is meant to lose nothing
_VALUES_AN_ITEM = 2**17  # Larger items are fewer.
_MOST_AUDIO_S = 20
_LEAST_CALLS = 3


class HeldOut:
    """The distinct calls but the traced one, by size, in two halves.

    The second half has the smallest and the largest, and is the check's. The first is for calibration and screening.
    """

    def __init__(self, real: RealCalls, config: Config) -> None:
        self._stage = config.verify.stage
        self._seed = config.seed
        self._traced = real.typical
        distinct = {call.digest: call for call in (*real.calls, *real.spare)}
        del distinct[self._traced.digest]
        self._others = sorted(distinct.values(), key=lambda call: call.size)
        self._first_half = self._others[1:-1:2]
        first_half = {call.digest for call in self._first_half}
        self._second_half = [call for call in self._others if call.digest not in first_half]

    @property
    def has_other_values(self) -> bool:
        """Whether the check gets any values but the traced ones."""
        return bool(self._others) or self._jittered().digest != self._traced.digest

    def for_calibration(self, is_shared: bool) -> list[RealCall]:
        """Returns calls of many sizes. `is_shared` says that the check takes its calls from the same source."""
        calls = self._first_half[1::2] if is_shared else self._others
        return self._some(sorted([self._traced, *calls], key=lambda call: call.size), _MANY_ITEMS)

    def for_check(self, sample_set: SampleSet) -> list[RealCall]:
        """Returns calls of many sizes: a typical one, the smallest, the largest, and then others."""
        if not self._others:
            return [self._jittered()]
        if self._stage == "screen":
            calls = self._first_half[::2] or self._second_half
        elif self._stage or sample_set == "held_out":
            calls = self._second_half
        else:
            calls = self._others
        return self._some(calls, _FEW_ITEMS if sample_set == "few" else _MANY_ITEMS)

    def _jittered(self) -> RealCall:
        generator = torch.Generator().manual_seed(self._seed)
        return replace(self._traced, tensors=tuple(jittered(x, generator) for x in self._traced.tensors))

    def _some(self, ranked: Sequence[RealCall], wanted_items: int) -> list[RealCall]:
        """Returns calls that are spread over the sizes, with both ends, until they hold about that many items."""
        order = spread(range(len(ranked)))
        calls: list[RealCall] = []
        for index in dict.fromkeys([order[0], 0, len(ranked) - 1, *order]):
            calls.append(ranked[index])
            if len(calls) >= _LEAST_CALLS and self._is_enough(calls, wanted_items):
                break
        return calls

    def _is_enough(self, calls: Sequence[RealCall], wanted_items: int) -> bool:
        items = sum(max(call.items, math.ceil(call.size / _VALUES_AN_ITEM)) for call in calls)
        return items >= wanted_items or sum(call.audio_s for call in calls) >= _MOST_AUDIO_S
