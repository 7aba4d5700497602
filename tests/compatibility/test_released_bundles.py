"""A bundle of each released format still reproduces."""

import json

from tests.harness import QUICK, ROOT, needs


@needs("einops")  # which its model imports
def test_format_1(cli):
    bundle = ROOT / "tests/compatibility/bundle-format-1.zip"
    timing = [override for override in QUICK if override.startswith("timing.")]
    out = cli("reproduce", "d8056fb13ca0", "--from", bundle, "--trust", *timing, "--format", "json").out
    (rerun,) = json.loads(out)["rows"]
    assert rerun["new"]["signature"] == rerun["old"]["signature"] == "d8056fb13ca0"
    assert rerun["new"]["status"] == "ok" and rerun["changed_sources"] == []
