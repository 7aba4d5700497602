import numpy
import pytest

from bench_runner.comparing.culprits import Culprit, slower_parts
from bench_runner.timing.sequential import LOOKS, StoppingRule
from bench_runner.timing.turns import Pair

pytestmark = pytest.mark.quick


def run(rule, typical, total=None):
    """As a measurement whose budget allows that many pairs. Returns its ratio, and the pairs that it took."""
    total = typical if total is None else total
    pairs = [
        Pair(float(a), float(b), ([], []), ([], [])) for a, b in zip(numpy.exp(typical), numpy.exp(total), strict=True)
    ]
    for count in (count for count in LOOKS if count < len(pairs)):
        if ratio := rule.early_answer(pairs[:count], target=0.02):
            return ratio, count
    return rule.last_answer(pairs), len(pairs)


def test_repeated_looks_keep_the_error_rate():
    """At 80%, so that few trials show it."""
    rng = numpy.random.default_rng(0)
    ratios = [run(StoppingRule(0.8, divides=1.0), logs)[0] for logs in rng.normal(0, 0.03, (120, 16))]
    assert 5 <= sum(not ratio.low <= 1 <= ratio.high for ratio in ratios) <= 24


@pytest.mark.parametrize(
    ("change", "verdict", "most_pairs"), [(0.5, "slower", 4), (-0.01, "faster", 36), (0, "same", 27)]
)
def test_it_stops_when_the_verdict_is_clear(change, verdict, most_pairs):
    ratio, count = run(StoppingRule(), numpy.random.default_rng(1).normal(change, 0.007, 60))
    assert ratio.verdict == verdict and count <= most_pairs


def test_a_gate_goes_on_until_the_totals_rule_a_slowdown_out_too():
    rng = numpy.random.default_rng(2)
    typical = rng.normal(0, 0.002, 60)
    steady, early = run(StoppingRule(limit=0.05), typical)
    noisy, late = run(StoppingRule(limit=0.05), typical, rng.normal(0, 0.04, 60))
    assert steady.rules_out(0.05) and noisy.rules_out(0.05) and early == 4 and late >= 15


def test_culprits_are_found_on_a_machine_that_changes_its_pace():
    def costs(pace, extra):
        modules = {f"blocks.{n}.attn (Attention)": 1 + extra / 4 for n in range(4)}
        modules |= {f"blocks.{n}.mlp (Mlp)": 5 + extra * (n == 2) for n in range(4)}
        operators = {f"aten::op{n}": 3 for n in range(9)}
        return {
            kind: {
                name: {"calls": 1, "time_s": pace * seconds, "allocated_bytes": 0} for name, seconds in times.items()
            }
            for kind, times in (("module", modules), ("operator", operators))
        }

    found = slower_parts([(costs(1, 0), costs(pace, 2)) for pace in (2, 1, 2, 2, 0.5)], added_s=4)
    assert sorted(found, key=lambda culprit: culprit.name) == [
        Culprit("module", "blocks.*.attn (Attention)", 2, None, 4, 4),
        Culprit("module", "blocks.2.mlp (Mlp)", 2, None, 1, 1),
    ]


def confirmed(speedups):
    pairs = []
    for speedup in speedups:
        pairs.append(Pair(1 / speedup, 1 / speedup, ([], []), ([], [])))
        ratio = StoppingRule().confirming_answer(pairs, planned=3)
        if ratio:
            return ratio.verdict, len(pairs)
    raise AssertionError("It never ended.")


def test_a_confirmation_takes_two_more_pairs_only_for_a_clear_gain_that_is_unproven():
    assert confirmed([2.93, 2.2, 2.1, 2.3, 2.2]) == ("faster", 5)
    assert confirmed([2.2, 2.21, 2.19, 9, 9]) == ("faster", 3)
    assert confirmed([1.0, 1.1, 0.95, 9, 9]) == ("inconclusive", 3)
    assert confirmed([2.9, 0.9, 1.0, 1.0, 1.0]) == ("inconclusive", 5)
