import csv
import io

import pytest

from bench_runner import units
from tests.harness import QUICK, known


def test_a_models_name_stays_text(cli):
    names = ["[red]", "=1+1", "<script>|x", "\x1b[2J"]
    shown = cli("-m", *QUICK, *known("Scales"), "suite=inference", f"model.label={','.join(names)}")
    for stream in shown:
        assert all(name in stream for name in names[:3]) and "\x1b" not in stream
    rows = csv.DictReader(io.StringIO(cli("show", "--format", "csv").out))
    assert [row["model"] for row in rows][:3] == ["[red]", "'=1+1", "<script>|x"]
    assert r"| \<script\>\|x |" in cli("show", "--format", "markdown").out


def test_the_table_shows_what_varies_within_100_columns(cli):
    out = cli("-m", *QUICK, *known("Sleeps", seconds="0,0.001"), "precision=fp32,amp_bf16", "suite=train").out
    heading = next(line for line in out.splitlines() if line.startswith("signature"))
    assert heading.split()[:3] == ["signature", "precision", "seconds"] and "batch" not in heading
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(
    ("value", "text"),
    [(5e-5, "50.0 µs"), (0.02, "20.0 ms"), (0.09999, "100 ms"), (0.9999, "1.00 s"), (1234, "1,234 s")],
)
def test_seconds(value, text):
    assert units.seconds(value) == text
