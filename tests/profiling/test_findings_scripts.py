"""Real processes, for what a fork of this one cannot show. The benchmarks run all the planted scripts."""

from tests.profiling.planted_scripts import findings_of_script, is_right


def test_the_slow_line_of_a_loaders_worker_is_found():
    name = "starved_loader__few_workers"
    findings = findings_of_script(name, seconds=3)
    assert is_right(name, findings), findings
    assert "time.sleep(0.001)" in findings[0].what
