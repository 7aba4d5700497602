"""Figures for a paper, from stored rows."""

import math
import struct
from pathlib import Path
from xml.etree import ElementTree

import pytest

import bench_runner
from bench_runner.report.paper.figure import draw
from bench_runner.report.paper.plot import make_plot
from bench_runner.store.selection import select
from tests.harness import write
from tests.report.test_paper_table import MODEL, STUDY, study, timed
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick

OVER_CHUNKS = ["--x", "chunk_size", "--y", "time_s", "--by", "model.width"]


def plot_of(store, *names):
    return make_plot(select(store, None, everything=True).rows, *names)


def points(plot):
    """Each series' points, by its values."""
    return {
        (*line.series.colour_values.values(), *line.series.style_values.values()): [(p.x, p.y) for p in line.points]
        for line in plot.lines
    }


def test_rows_that_differ_in_another_key_get_their_own_line_and_look():
    plot = plot_of(store_sweep(*STUDY, figures=study), "chunk_size", "time_s", "model.width")
    assert points(plot) == {
        ("8", "2"): [(0.5, 8), (2, 32)],
        ("8", "3"): [(0.5, 12), (2, 48)],
        ("16", "2"): [(0.5, 16), (2, 64)],
        ("16", "3"): [(0.5, 24), (2, None)],
    }
    assert plot.notes == ["Not drawn: 1 out of memory."]
    (axes,) = draw(plot).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Chunk (s)", "Time (ms)")
    drawn = [container[0] for container in axes.containers]
    assert len({(line.get_marker(), line.get_linestyle()) for line in drawn}) == 4  # also without colour
    assert math.isnan(drawn[3].get_ydata()[1])
    (bars,) = axes.containers[0][2]
    assert bars.get_segments()[1].ravel().tolist() == pytest.approx([2, 31.68, 2, 32.32])


@pytest.mark.parametrize("x", ["size", "model.width"])
def test_a_helper_key_stands_for_the_keys_that_it_sets(x):
    keys = ["+size=8,16", "model.width=${size}", "model.depth=2,3", "chunk_size=500ms"]
    store = store_sweep("model=waveunet", "suite=inference", *keys, figures=study)
    assert points(plot_of(store, x, "time_s")) == {("2",): [(8, 8), (16, 16)], ("3",): [(8, 12), (16, 24)]}
    assert bench_runner.format_table(format="markdown", pivot=x).startswith("| Depth | Time (ms), ")


def test_a_rates_interval_is_the_times_turned_over():
    store = store_sweep(*MODEL, "batch_size=1,3", figures=lambda row: timed(1.0, share=0.5))
    (line,) = plot_of(store, "batch_size", "throughput").lines
    assert (line.points[1].y, line.points[1].interval) == (3, (2, 6))


def test_repeated_runs_and_other_devices_are_not_joined():
    for device in ("A", "A", "B"):
        store = store_sweep(*MODEL, "batch_size=1,2", figures=lambda row, device=device: {"device_name": device})
    plot = plot_of(store, "batch_size", "time_s")
    assert [[point.x for point in line.points] for line in plot.lines] == [[1, 2]] * 3


def test_names_and_results_on_the_x_axis_are_not_joined():
    store = store_sweep(*STUDY, figures=study)
    plot = plot_of(store, "parameters", "flops", "chunk_size")
    assert not plot.is_joined and plot.lines[0].points[0].label == "width 8, depth 2"
    assert points(plot)["0.5s",] == [(1.6, 8), (2.4, 12), (3.2, 16), (4.8, 24)]
    plot = make_plot(select(store_sweep(*MODEL, "precision=fp32,bf16"), None).rows, "precision", "time_s")
    assert not plot.is_joined and list(plot.ticks.values()) == ["fp32", "bf16"]
    assert [point.marks for point in plot.lines[0].points] == ["", "a"]  # which was not verified


def test_the_files_have_a_columns_width_and_the_pdf_embeds_truetype():
    store_sweep(*STUDY, figures=study)
    command("report", *OVER_CHUNKS)
    pdf = Path("figure.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 237.6 " in pdf
    assert bench_runner.write_figure(x="chunk_size", y="time_s", by="model.width").read_bytes() == pdf
    command("report", *OVER_CHUNKS, "--out", "figures/size.PNG")
    assert struct.unpack(">I", Path("figures/size.PNG").read_bytes()[16:20]) == (990,)


def test_users_text_is_no_mathtext():
    labels = [r"$\frac{a$ $", "_hidden <b>&", "模型"]
    store_sweep(*MODEL, "seed=0,1,2", figures=lambda row: {"model": labels[row["seed"]]})
    for out in ("figure.pdf", "figure.svg"):
        command("report", "--x", "seed", "--y", "time_s", "--out", out)
    assert set(labels) <= {text.text for text in ElementTree.parse("figure.svg").iterfind(".//{*}text")}


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["--out", "figure.pdf"], "--x"),
        (["--x", "chunk_size"], "--y"),
        (["--x", "model.widht", "--y", "time_s"], "model.width"),
        (["--x", "chunk_size", "--y", "status"], "numeric"),
        (["--x", "chunk_size", "--y", "sdr_db"], "sdr_db"),
        (["--x", "chunk_size", "--y", "time_s", "--by", "flops"], "--by"),
        ([*OVER_CHUNKS, "--out", "figure.jpg"], ".png"),
        ([*OVER_CHUNKS, "--out", "paper.pdf"], "not overwritten"),
    ],
)
def test_a_wrong_request_is_refused_and_nothing_is_written(words, hint):
    store_sweep(*STUDY, figures=study)
    paper = write("paper.pdf", "%PDF-1.5 my paper")
    assert hint in command("report", *words, code=2).err
    assert paper.read_text() == "%PDF-1.5 my paper" and not list(Path().glob("figure.*"))


def test_more_series_than_looks_are_refused():
    store_sweep(*MODEL, "batch_size=1,2", "seed=range(9)")
    assert "--where seed=0" in command("report", "--x", "batch_size", "--y", "time_s", code=2).err
