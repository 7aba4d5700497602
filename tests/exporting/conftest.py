import json

import pytest

from tests.exporting.folders import BRIEFLY


@pytest.fixture
def exported_from(sweep, cli, warm_compiler):
    """Measures, exports the last row into `out`, and returns what the export says."""

    def run(*overrides, out="out"):
        row = sweep(*overrides)[-1]
        assert row["status"] == "ok", row["error"]
        return json.loads(
            cli("export", row["signature"], "--out", out, "--untrained", "--format", "json", *BRIEFLY).out
        )

    return run
