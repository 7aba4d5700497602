"""Calls from several threads get their process-wide switches, and counts stay small."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bench_runner.portable.call_context import CallContext
from bench_runner.portable.call_counts import MOST_REASONS, CallCounts
from bench_runner.portable.switches import attribute

pytestmark = pytest.mark.quick


def test_a_modes_switches_are_seen_by_no_other_call():
    switch = SimpleNamespace(value=0)
    contexts = [CallContext("cpu"), CallContext("cpu", of_mode=lambda: [attribute(switch, "value", 1)])]

    def values_seen(number):
        with contexts[number % 2].entered():
            first = switch.value
            threading.Event().wait(0.001)
            return {first, switch.value}

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(values_seen, range(60))) == [{0}, {1}] * 30
    with contexts[0].entered():  # as when a training step calls another export
        assert values_seen(1) == {1} and switch.value == 0


def test_reasons_are_bounded_and_no_call_is_lost():
    counts = CallCounts()
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(counts.note_original, map(str, range(500))))
    assert counts.so_far()["original"] == 500
    assert len(counts.so_far()["reasons"]) == sum(firsts) == MOST_REASONS + 1
