import csv
import io
import json

import pytest

from bench_runner.core import units
from bench_runner.report.fields import speedup_text
from bench_runner.timing.verdict import Ratio
from tests.harness import QUICK, known, write
from tests.stored import command, store_sweep


def test_a_models_name_stays_text(cli):
    names = ["[red]", "=1+1", "<script>|x", "\x1b[2J"]
    shown = cli("-m", *QUICK, *known("Scales"), "suite=inference", f"model.label={','.join(names)}")
    for stream in shown:
        assert all(name in stream for name in names[:3]) and "\x1b" not in stream
    rows = csv.DictReader(io.StringIO(cli("show", "--format", "csv").out))
    assert [row["model"] for row in rows][:3] == ["[red]", "'=1+1", "<script>|x"]
    assert r"| \<script\>\|x |" in cli("show", "--format", "markdown").out


@pytest.mark.quick
def test_the_table_shows_what_varies_within_100_columns():
    store_sweep(*known("Sleeps", seconds="0,0.001"), "precision=fp32,bf16", "suite=train")
    out = command("show").out
    heading = next(line for line in out.splitlines() if line.startswith("signature"))
    assert heading.split()[:3] == ["signature", "precision", "seconds"] and "batch" not in heading
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(
    ("value", "text"),
    [(5e-5, "50.0 µs"), (0.02, "20.0 ms"), (0.09999, "100 ms"), (0.9999, "1.00 s"), (1234, "1,234 s")],
)
@pytest.mark.quick
def test_seconds(value, text):
    assert units.seconds(value) == text


def test_escapes_in_a_name_an_error_and_a_log_stay_text(cli):
    title = "\x1b]0;title\x07\x9b2J\u202e"
    write("net.py", f"def build():\n    print({title!r})\n    raise ValueError({title!r})")
    model = ["model=custom", "model.target=net.py:build", "model.input=[batch,4]", f"model.label={title}"]
    shown = [cli(*QUICK, *model, "suite=inference", "name=x", code=1), cli("logs", "x"), cli("status")]
    shown += [cli("show", "--format", name) for name in ("table", "csv", "metrics")]
    for out, err in shown:
        assert r"\x1b]0;title\x07\x9b2J\u202e" in out and not set("\x1b\x07\x9b\u202e") & set(out + err)
    assert json.loads(cli("show", "--format", "json").out)[0]["model"] == title


@pytest.mark.parametrize(
    ("ratios", "text", "verdict"),
    [
        ([0.5, 0.85], "1.53x (too noisy)", "inconclusive"),
        ([0.01, 0.0104], "98.06x (at least 28.14)", "faster"),
        ([0.5, 0.5], "2.00x (2.00-2.00)", "faster"),
    ],
)
@pytest.mark.quick
def test_an_interval_that_says_nothing_is_not_printed(ratios, text, verdict):
    ratio = Ratio.of_pairs(ratios)
    row = {"speedup": 1 / ratio.estimate, "speedup_low": 1 / ratio.high, "speedup_high": 1 / ratio.low}
    assert (speedup_text(row), ratio.verdict) == (text, verdict)
