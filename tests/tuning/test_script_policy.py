"""How often a script runs, what its claim is made of, and when its results count as the same."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

from bench_runner.scripts.recording.recording import Recording
from bench_runner.tuning.budget import Budget
from bench_runner.tuning.script.claim import Pair, ScriptClaim, TimedRun
from bench_runner.tuning.script.outputs import compare_generated, compare_outputs
from bench_runner.tuning.script.plan import run_limits_for
from bench_runner.tuning.script.runs import MOST_PAIRS, wants_another
from bench_runner.tuning.script.tune import share_of_budget

pytestmark = pytest.mark.quick


def run_of(startup_s, cycle_s, calls=101):
    """A transform is called before the model."""
    return TimedRun(
        has_finished=True,
        time_s=startup_s + (calls - 1) * cycle_s,
        calls=calls + 1,
        first_ends_s=[1.0, startup_s, startup_s + cycle_s],
        last_end_s=startup_s + (calls - 1) * cycle_s,
        last_loading_call=1,
        counts={"fast": calls, "original": 0, "reasons": {}},
        left_alone=[],
    )


def pairs_of(*speedups):
    plain = run_of(2, 0.1)
    return [Pair(plain, replace(plain, time_s=plain.time_s / speedup)) for speedup in speedups]


def test_the_claim_counts_the_start_up_that_the_export_adds():
    claim = ScriptClaim.of([Pair(run_of(2, 0.1), run_of(3.5, 0.025))] * 2, [])
    assert (claim.baseline_time_s, claim.time_s, claim.speedup) == pytest.approx((12, 6, 2))
    assert (claim.added_startup_s, claim.steady_speedup) == pytest.approx((1.5, 4))


def test_generated_tokens_are_compared_call_by_call_in_any_order():
    assert compare_generated([], [], []) == []
    [reordered] = compare_generated("abb", "abb", "bab")
    [changed] = compare_generated("abb", "bab", "aba")
    [unseeded] = compare_generated("abb", "abc", "abd")
    assert (reordered.is_same, changed.is_same, unseeded.is_same) == (True, False, None)
    assert changed.detail.startswith("1 of 3")


def test_pairs_go_on_while_they_disagree_and_there_is_time():
    assert wants_another(pairs_of(2), spent_s=500, total_s=10)
    assert not wants_another(pairs_of(2, 2.1), spent_s=50, total_s=70)
    assert wants_another(pairs_of(2, 3), spent_s=50, total_s=70)
    assert not wants_another(pairs_of(2, 3, 2, 3), spent_s=100, total_s=70)
    assert wants_another(pairs_of(2, 2.01, 2), spent_s=50, total_s=70)
    assert not wants_another(pairs_of(2, 2.01, 2, 2.02), spent_s=50, total_s=700)
    assert wants_another(pairs_of(2, 3, 2, 3), spent_s=50, total_s=700)
    assert not wants_another(pairs_of(*[2, 3] * (MOST_PAIRS // 2)), spent_s=50, total_s=700)


def test_a_budget_keeps_only_the_time_that_a_short_script_needs_and_stops_a_long_one():
    short = Recording(modules=[], left_out=[], has_finished=True, startup_s=2, wall_s=10)
    assert run_limits_for(short, budget_s=600, seconds=None).total_s == 120
    long = run_limits_for(replace(short, has_finished=False, wall_s=62), budget_s=600, seconds=None)
    assert (long.total_s, long.seconds) == (200, 48)
    assert run_limits_for(replace(short, has_finished=False), budget_s=None, seconds=3).seconds == 3
    assert run_limits_for(replace(short, wall_s=50), budget_s=60, seconds=None).seconds > 50


def test_the_budget_follows_the_modules_time_with_a_floor():
    def share(*shares):
        return share_of_budget([SimpleNamespace(share=share) for share in shares])

    assert (share(0.6), share(0.6, 0.3), share(0.9, 0.01)) == pytest.approx((1, 2 / 3, 1 / 1.3))


def compared(name, plain, fast, plain_again=None):
    sides = []
    for side, content in enumerate([plain, plain if plain_again is None else plain_again, fast]):
        file = Path(f"{side}-{name}")
        if isinstance(content, numpy.ndarray):
            save_array(file, content)
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        sides.append({name: file})
    (output,) = compare_outputs(*sides)
    return output


def save_array(file, values):
    if file.suffix == ".wav":
        pytest.importorskip("soundfile").write(file, values, 8000, "FLOAT")
    else:
        numpy.save(file, values)


@pytest.mark.parametrize(
    ("plain", "fast", "is_same"),
    [
        ("cat,0.99871230\n", "cat,0.99871241\n", True),
        ("cat 0.127\n", "cat 0.128\n", True),
        ("[ 0.5  1.2e-09]\n", "[ 0.5 -3.1e-09]\n", True),
        (json.dumps({"score": 1234.56789}), json.dumps({"score": 1234.56801}), True),
        ("cat,0.9987\n", "dog,0.9987\n", False),
        ("7,0.9987\n", "8,0.9987\n", False),
        ("token 30521\n", "token 30522\n", False),
        ("cat,0.9987\n", "cat,0.9712\n", False),
        ("1920.5 0.9500\n", "1920.5 0.6100\n", False),
        ("loss 0.25\n", "loss nan\n", False),
        ("a\nb\n", "a\n", False),
    ],
)
def test_a_text_is_the_same_if_only_rounding_differs(plain, fast, is_same):
    assert compared("out.txt", plain, fast).is_same is is_same


def test_a_line_with_a_time_hides_no_other_line():
    assert compared("out.txt", "cat\ntook 3.1\n", "cat\ntook 1.4\n", "cat\ntook 3.3\n").is_same
    assert compared("out.txt", "cat\ntook 3.1\n", "dog\ntook 1.4\n", "cat\ntook 3.3\n").is_same is False
    assert compared("out.txt", "took 3.1\n", "took 1.4\n", "took 3.3\n").is_same is None


@pytest.mark.parametrize("name", ["stem.wav", "vectors.npy"])
def test_arrays_are_compared_by_their_values(name):
    values = numpy.sin(numpy.arange(800)) / 2
    assert compared(name, values, values * (1 + 1e-5)).relative_error == pytest.approx(1e-5, rel=0.05)
    assert compared(name, values, values * 1.01).is_same is False
    assert compared(name, values, values[:-1]).is_same is False
    assert compared(name, values, numpy.where(values > 0.4, numpy.nan, values)).is_same is False
    assert compared(name, values, -values, plain_again=values[::-1]).is_same is None


def test_a_file_that_cannot_be_read_is_not_called_the_same():
    assert compared("out.pt", b"\x80\x01", b"\x80\x02").is_same is None
    assert compared("out.npy", b"\x80\x01", b"\x80\x01").is_same


def test_a_missing_file_differs_unless_its_name_changes_in_each_run():
    file = Path("a")
    file.touch()
    (missing,) = compare_outputs({"out": file}, {"out": file}, {})
    assert missing.is_same is False
    assert compare_outputs({"10-01.log": file}, {"10-03.log": file}, {"10-02.log": file}) == []


def test_only_the_first_confirmation_may_use_the_time_of_the_scripts_runs():
    budget = Budget(100, clock=lambda: 0, grace_s=40)
    assert (budget.for_probes_s, budget.for_confirming_s) == (100, 140)
    budget.note_answer()
    assert budget.for_confirming_s == 100
