import pytest

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.report.forecast import Forecast
from bench_runner.store.differences import varying_keys
from bench_runner.store.task import planned_rows, tasks_of

pytestmark = pytest.mark.quick


def forecasts(line, seconds_of, lanes=1):
    """The estimate after each row but the last, and the true time left."""
    rows = planned_rows(tasks_of(plan_sweep(line.split()).experiments), None)
    forecast = Forecast(rows, varying_keys(rows))
    seconds = [seconds_of(row) for row in rows]
    for done, row in enumerate(rows[:-1], 1):
        forecast.finished(row | {"elapsed_s": seconds[done - 1]}, sum(seconds[:done]) / lanes)
        yield forecast.left_s(), sum(seconds[done:]) / lanes


def demo_seconds(row):
    return 90 if row["optimize"] == "compile" else 20 if row["model"] == "htdemucs" else 3


@pytest.mark.parametrize("lanes", [1, 4])
def test_there_is_an_estimate_once_each_kind_has_been_timed(lanes):
    pairs = list(forecasts("suite=inference batch_size=1,2,3 optimize=default,compile", demo_seconds, lanes))
    assert pairs[0][0] is None and all(left == pytest.approx(true) for left, true in pairs[1:])


@pytest.mark.parametrize(
    ("line", "seconds_of"),
    [
        ("sweep=demo", demo_seconds),
        ("suite=inference batch_size=1,2,4,512", lambda row: row["batch_size"]),
        ("suite=inference timing.budget_s=1,2,600", lambda row: row["config"]["timing"]["budget_s"]),
        ("launcher=slurm seed=range(4)", demo_seconds),
    ],
)
def test_there_is_none_while_an_unlike_row_is_left(line, seconds_of):
    assert {left for left, _ in forecasts(line, seconds_of)} == {None}
