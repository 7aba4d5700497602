"""Turns what was observed into a short, ranked list of findings."""

from bench_runner.profiling.findings.evidence import Evidence
from bench_runner.profiling.profile import Finding, Profile


def find(profile: Profile, evidence: list[Evidence]) -> list[Finding]:
    """Returns the findings, the largest first."""
    return []
