import csv
import io
import json
import statistics

import pandas
import pytest

from tests.harness import known
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick


@pytest.fixture
def show():
    store_sweep(*known("Allocates", mib=1), "batch_size=1,2,10", "precision=fp32,bf16", "suite=train")
    return lambda *words, **options: command("show", *words, **options)


def test_filters_sorts_and_columns(show):
    def picked(*words):
        out = show("--format", "json", "--columns", "batch_size,precision", *words).out
        return [tuple(row.values()) for row in json.loads(out)]

    assert picked("--where", "precision=bf16", "--sort", "batch_size:desc") == [(10, "bf16"), (2, "bf16"), (1, "bf16")]
    assert picked("--where", "peak_memory_bytes>1.5MiB", "--where", "precision.weights!=bf16") == [
        (2, "fp32"),
        (10, "fp32"),
    ]
    assert picked("--where", "batch_size=1,10", "--sort", "precision,batch_size", "--limit", "3") == [
        (1, "bf16"),
        (10, "bf16"),
        (1, "fp32"),
    ]
    assert len(picked("--where", "time_s<5min", "--where", "speedup=null")) == 6 and not picked("--where", "speedup>0")

    chosen = ["--columns", "batch_size,peak_memory_bytes,model.kwargs.mib", "--limit", "1"]
    assert show(*chosen).out.split()[:7] == [
        "batch_size",
        "peak_memory_bytes",
        "model.kwargs.mib",
        "1",
        "1.00",
        "MiB",
        "1",
    ]
    assert show(*chosen, "--format", "markdown").out.splitlines()[2] == "| 1 | 1.00 | 1 |"
    assert show(*chosen, "--format", "csv").out.splitlines()[0] == chosen[1]
    for words, message in [
        (["--sort", "troughput"], "Did you mean throughput?"),
        (["--where", "time_s"], "Write it like"),
        (["--where", "time_s<soon"], "such as 50ms"),
        (["--where", "precision>1"], "no number"),
        (["status=ok"], "--where status="),
    ]:
        assert message in show(*words, code=2).err


def test_the_per_metric_form(show, store):
    lines = list(csv.DictReader(io.StringIO(show("--format", "metrics").out)))
    assert list(lines[0])[:6] == ["Metric", "Average", "Deviation", "Min", "Max", "count"] and list(lines[0])[-2:] == [
        "host",
        "GPU",
    ]
    by_metric = {line["Metric"]: line for line in lines if (line["batch_size"], line["precision"]) == ("10", "bf16")}
    samples = (
        pandas.read_parquet(store.samples_path)
        .query(f"signature == '{by_metric['time_s']['signature']}' and stage == 'backward'")
        .time_s
    )
    expected = [samples.mean(), statistics.stdev(samples), samples.min(), samples.max(), 2]
    assert [float(value) for value in list(by_metric["backward_s"].values())[1:6]] == pytest.approx(expected)
    assert float(by_metric["peak_memory_bytes"]["Average"]) == pytest.approx(10 * 2**20, rel=0.01)


def test_many_long_settings_still_fit_100_columns():
    swept = [
        f"+model.kwargs.unless={'a' * 90},{'b' * 90}",
        "model.label=m",
        "seed=0,1",
        "suite.train.weight_decay=0,0.0001",
    ]
    store_sweep(*known("Misbehaves", how="own_error", at_batch=9), *swept, "suite=train")
    out = command("show").out
    table = out.partition("Recommendation")[0]
    assert max(map(len, table.splitlines())) <= 100 and all(
        word in table for word in ("unless", "weight_decay", "time", "memory")
    )
