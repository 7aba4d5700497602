"""Each planted cause is the first finding, at its line, and a healthy script gets none."""

import pytest

from tests.profiling.planted_scripts import NAMES, findings_of_script, is_right

pytestmark = pytest.mark.benchmark


@pytest.mark.parametrize("name", NAMES)
def test_findings(name, row):
    findings = findings_of_script(name, seconds=2)
    measured = ", ".join(f"{finding.kind} ({finding.share:.0%})" for finding in findings) or "no finding"
    target = "no finding" if name.startswith("healthy") else "first, at its line"
    row(f"Findings of `{name}.py`", measured, target, is_right(name, findings))
