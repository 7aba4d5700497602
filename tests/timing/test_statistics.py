import numpy
import pytest

from bench_runner.timing.statistics import median_with_interval, summarise_times
from bench_runner.timing.verdict import Ratio


@pytest.mark.quick
def test_summary_of_known_samples():
    summary = summarise_times([[float(n) for n in range(1, 102)]])
    assert summary == {
        "time_s": 51, "time_low_s": None, "time_high_s": None, "time_mean_s": 51,
        "time_std_s": pytest.approx(29.3, abs=0.01), "time_min_s": 1, "time_max_s": 101,
        "time_p90_s": 91, "time_p99_s": 100, "samples": 101, "processes": 1,
    }  # fmt: skip


@pytest.mark.parametrize("processes", [2, 3, 8])
@pytest.mark.quick
def test_the_interval_holds_the_truth_95_times_in_100_when_processes_differ(processes):
    rng = numpy.random.default_rng(0)
    held = 0
    for _ in range(1000):
        samples = numpy.exp(rng.normal(0, 0.05, (processes, 1)) + rng.normal(0, 0.01, (processes, 20)))
        _, low, high = median_with_interval(samples.tolist())
        held += low <= 1 <= high
    assert 930 <= held <= 970


@pytest.mark.slow  # 32,000 intervals from SciPy
@pytest.mark.parametrize("pairs", [3, 5, 7, 10])
@pytest.mark.parametrize("outliers", [0, 0.1])
def test_identical_programs_are_called_different_about_once_in_100(pairs, outliers):
    rng = numpy.random.default_rng(0)
    spread = numpy.where(rng.random((4000, pairs)) < outliers, 0.2, 0.02)
    verdicts = [Ratio.of_pairs(ratios).verdict for ratios in numpy.exp(rng.normal(0, spread)).tolist()]
    assert 0 < verdicts.count("faster") + verdicts.count("slower") <= 60


@pytest.mark.quick
def test_one_wild_pair_does_not_hide_a_difference():
    ratio = Ratio.of_pairs([1.028, 1.031, 1.029, 0.88, 1.032, 1.03, 1.027, 1.033])
    assert (ratio.verdict, ratio.estimate) == ("slower", pytest.approx(1.03, abs=0.001))


@pytest.mark.quick
def test_the_interval_of_known_ratios():
    """Of ten logarithms from 0 to 0.09, six are kept, and the winsorised ones have a sum of squares of 0.00425."""
    ratio = Ratio.of_pairs(numpy.exp(numpy.arange(10) / 100).tolist())
    reach = 4.0321 * (0.00425 / (6 * 5)) ** 0.5  # Student's 99% quantile for 5 degrees of freedom
    assert numpy.log([ratio.low, ratio.estimate, ratio.high]) == pytest.approx(
        [0.045 - reach, 0.045, 0.045 + reach], 1e-3
    )
    assert Ratio.of_pairs([2.0] * 4) == Ratio(2.0, 2.0, 2.0)
