from pathlib import Path

import pytest

from bench_runner.config.planning.planner import plan_sweep
from tests.harness import known, write

pytestmark = pytest.mark.quick


def planned(*overrides):
    return [experiment.plain for experiment in plan_sweep(overrides, config_dirs=[Path("conf")]).experiments]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("français", ["français"]),
        ("日本語,Ελληνικά,🎧 1", ["日本語", "Ελληνικά", "🎧 1"]),
        ("[é, ü]", ["é", "ü"]),
        ("\"'é,ü'\"", ["é,ü"]),
        ("'[é,{clé:ü}]'", [["é", {"clé": "ü"}]]),
    ],
)
def test_text_in_a_presets_grid(written, values):
    write("conf/sweep/mine.yaml", f"grid:\n  +model.kwargs.größe: {written}\n")
    assert [config["model"]["kwargs"]["größe"] for config in planned(*known("Scales"), "sweep=mine")] == values


def test_an_option_and_a_glob():
    write("conf/precision/réduit.yaml", "weights: bf16\n")
    write("conf/sweep/mine.yaml", "grid: {precision: réduit}\n")
    for line in ("sweep=mine", "precision=réduit", "precision=glob(ré*)"):
        assert [config["precision"]["weights"] for config in planned(line)] == ["bf16"]
