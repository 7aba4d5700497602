"""`sweep` on a list or a generator of points, and named grids."""

import itertools
import json
from pathlib import Path

import pandas
import pytest
import torch

import bench_runner
from bench_runner.store.store import Store
from tests.harness import QUICK, write
from tests.stored import command

NET = """
import os, torch
from parts import OUTPUTS

def build(width=4, depth=1):
    assert not os.path.exists(f"fail-{width}")
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, OUTPUTS))
"""
OWN = [*QUICK, "model=custom", "model.target=net.py:build", "model.input=[batch,4]", "suite=inference"]
WIDTH = "model.kwargs.width"


@pytest.fixture(autouse=True)
def model_files(in_empty_folder):
    write("net.py", NET)
    write("parts.py", "OUTPUTS = 2\n")


def planned(points, *overrides, **settings):
    return bench_runner.sweep(points, *OWN, *overrides, dry_run=True, **settings)


def study(*widths, **settings):
    write("study.py", f"WIDTHS = {widths}\n")  # A grid's own file lies in the snapshot too.
    return bench_runner.sweep(({WIDTH: width} for width in widths), *OWN, name="study", **settings)


def shown(*words):
    return json.loads(command("show", *words, "--format", "json").out)


def record_count():
    return len(list(Path("outputs").glob("xps/*/runs/*.json")))


def test_one_axis_depends_on_another_and_the_signatures_are_those_of_overrides():
    def points():
        point = {}
        for width in (8, 16):
            point.update({"model": {"kwargs": {"width": width}}, "batch_size": [1, 32 // width]})
            yield point
        yield [f"+{WIDTH}=2", "+model.kwargs.depth=3"]

    table = planned(points(), batch_size=5)
    assert list(zip(table[WIDTH], table.batch_size, strict=True)) == [(8, 1), (8, 4), (16, 1), (16, 2), (2, 5)]
    assert table["model.kwargs.depth"].isna().tolist() == [True] * 4 + [False]
    typed = bench_runner.sweep(*OWN, f"+{WIDTH}=8", "batch_size=1,4", dry_run=True)
    assert list(table.signature[:2]) == list(typed.signature)


def test_a_size_in_a_point_replaces_the_suites_as_a_typed_one_does():
    table = bench_runner.sweep([{"batch_size": 3}, {}], model="resnet18", suite="regseg", dry_run=True)
    for position, settings in enumerate([{"batch_size": 3}, {}]):
        alone = bench_runner.sweep(model="resnet18", suite="regseg", dry_run=True, **settings)
        assert list(table[table.position == position].signature) == list(alone.signature)


def test_variants_are_paired_with_the_first_point():
    table = planned([{"threads": 2}, {"threads": 1}], variants=("threads",))
    assert [json.loads(config)["baseline"]["first_values"] for config in table.config] == [{"threads": 2}] * 2


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([{"batch_size": 1}, {"batch_size": 0}], "Point 2, {'batch_size': 0}"),
        ([{}, {}, {"precison": "bf16"}], "(?s)Point 3.*precision"),
        ([{}, {"suite.train.optimizer": "adamw"}], "Point 2.*no effect"),
        ([{"seed": object()}], "Point 1"),
        ([{3: 1}], "Point 1"),
        (["batch_size=1"], "Point 1"),
        ([{"name": "a"}], "Point 1.*whole sweep"),
        ([{"seed": range(10**30)}], "Point 1.*limit"),
        ([{"seed": range(400), "batch_size": range(1, 200)}] * 2, "limit"),
        (({"seed": seed} for seed in itertools.count()), "limit"),
        ([], "no points"),
        ({"batch_size": 1}, "no list of points"),
        (study, r"Call study\(\)"),
    ],
)
def test_wrong_points_are_refused_before_anything_is_stored(points, message):
    with pytest.raises(bench_runner.UsageError, match=message):
        bench_runner.sweep(points, *OWN, name="study")
    assert not Path("outputs/sweeps").exists()


@pytest.mark.usefixtures("warm_server")
class TestNamedGrid:
    def test_it_measures_only_new_points_and_lists_those_that_left(self, capsys):
        first = study(8)
        second = study(16, 8, 32)
        assert list(second[WIDTH]) == [16, 8, 32] and second.run_id[1] == first.run_id[0] and record_count() == 3
        assert second.attrs["new"] == list(second.signature[[0, 2]]) and second.attrs["left"] == []
        bench_runner.sweep(*OWN, name="other")

        assert study(8, 2, dry_run=True).attrs["left"] == list(second.signature[[0, 2]])
        capsys.readouterr()
        third = study(8, 32)
        assert third.attrs["left"] == [second.signature[0]] and third.attrs["new"] == [] and record_count() == 4
        assert f"{second.signature[0]} " in capsys.readouterr().err
        pandas.testing.assert_frame_equal(third, bench_runner.load("study"))
        for words in ([], ["study"]):
            assert [row["run_id"] for row in shown(*words)] == list(third.run_id)
        assert "2/2 done" in command("list").out
        assert list(bench_runner.reproduce("study", dry_run=True).signature) == list(third.signature)
        command("report", "study")
        assert second.signature[0] not in Path("report.html").read_text()

        for everything in (pandas.read_parquet("outputs/results.parquet"), bench_runner.load()):
            assert everything.run_id.is_unique and set(second.run_id) < set(everything.run_id)
        assert study(16).run_id[0] == second.run_id[0] and record_count() == 4

    def test_a_key_that_only_now_differs_gets_its_column(self):
        study(8)
        study(16)
        assert list(study(8, 16)[WIDTH]) == [8, 16] and record_count() == 2

    def test_a_point_is_the_same_when_a_helper_key_gives_its_value(self):
        first = study(8)
        table = bench_runner.sweep([{"+size": 8}, {"+size": 16}], *OWN, f"+{WIDTH}=${{size}}", name="study")
        assert list(table["size"]) == [8, 16] and table.run_id[0] == first.run_id[0]

    def test_benchmark_takes_points_too(self):
        module = torch.nn.Linear(4, 2)
        for sizes in ([1], [1, 3]):
            points = ({"batch_size": size} for size in sizes)
            table = bench_runner.benchmark(module, torch.ones(2, 4), points, *QUICK, suite="inference", name="study")
        assert list(table.batch_size) == [1, 3] and record_count() == 2

    def test_a_point_is_measured_again_once_its_code_or_its_timing_has_changed(self):
        first = study(8)
        write("parts.py", "OUTPUTS = 300\n")
        edited = study(8)
        assert edited.parameters[0] > first.parameters[0]
        assert edited.attrs == first.attrs and not edited.warnings.any()
        longer = study(8, timing={"iterations": 5})
        assert list(longer.samples) == [5] and longer.attrs["left"] == []
        write("parts.py", "OUTPUTS = 2\n")
        assert study(8, timeout_s=1000).run_id[0] == first.run_id[0]

    def test_a_failed_point_is_tried_again_unless_it_has_left(self):
        write("fail-8", "")
        write("fail-16", "")
        first = study(4, 8, 16)
        assert list(first.status) == ["ok", "error", "error"]
        Path("fail-8").unlink()
        second = study(4, 8)
        assert list(second.status) == ["ok", "ok"] and second.run_id[0] == first.run_id[0]
        command("resume", "study", "--retry")
        assert record_count() == 4

    def test_without_a_name_or_without_points_everything_is_measured(self):
        for _ in range(2):
            bench_runner.sweep([{WIDTH: 8}], *OWN)
            bench_runner.sweep(*OWN, name="plain")
        assert record_count() == 4

    def test_a_grid_that_is_running_is_not_changed(self):
        study(8)
        with Store("outputs").find_sweep("study").claimed(), pytest.raises(bench_runner.UsageError, match="running"):
            study(16)
        assert len(shown("study")) == record_count() == 1
