"""A script's profile in the terminal and as the data of its charts. test_browser.py has the page in a browser."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest

from bench_runner.profiling.profile import Bound, Phase
from bench_runner.report.console import make_console
from bench_runner.report.html.roofline_chart import roofline
from bench_runner.report.html.timeline_chart import timeline
from bench_runner.report.profiling.layer_groups import grouped_layers, time_of
from bench_runner.report.profiling.summary import print_next_command, print_profile
from bench_runner.report.profiling.wording import layer_name, place
from bench_runner.scripts.command import ScriptCommand
from tests.report.profiles import INFERENCE_S, TRAINING_S, bare_profile, layer, rank, training_profile

pytestmark = pytest.mark.quick


def summary(profile, width=100):
    console = make_console(io.StringIO())
    console.width = width
    print_profile(console, profile, Path("page.html"))
    return console.file.getvalue().splitlines()


def cells(lines, first):
    return next(re.split(r"\s{2,}", line.strip()) for line in lines if line.strip().startswith(first))


def test_only_layers_that_do_the_same_work_are_joined():
    layers = [layer(f"blocks.{index}.mlp.0") for index in (0, 1, 2, 10)]
    layers += [layer("blocks.3.mlp.0", flops=1e6), layer("blocks.4.mlp.0", kind="Conv1d"), layer("head")]
    layers[0] = layer("blocks.0.mlp.0", time_s=0.015, bound=Bound.PYTHON)
    joined, *rest = grouped_layers(layers)
    assert [other.name for other in rest] == ["blocks.3.mlp.0", "blocks.4.mlp.0", "head"]
    assert (joined.name, joined.flops, joined.bytes, joined.bound) == ("blocks.{0-2,10}.mlp.0", 960e6, 16e6, "python")
    assert time_of(joined) == pytest.approx(0.024)
    assert joined.compute_share == pytest.approx(960e6 / 0.024 / 100e9)


@pytest.mark.parametrize("width", [80, 100, 120])
def test_the_summary_fits_the_terminal_and_ends_with_the_findings(width):
    lines = summary(training_profile(), width)
    assert max(map(len, lines)) <= width and len(lines) <= 55
    assert cells(lines, "loader")[:3] == ["loader", "30.0 ms", "30%"]
    assert cells(lines, "1  ") == [
        "1",
        "50",
        "100 ms",
        "30.0 ms",
        "2.00 ms",
        "18.0 ms",
        "36.0 ms",
        "4.00 ms",
        "10.0 ms",
    ]
    costliest = re.split(r"\s{2,}", next(line for line in lines if "{0-5}.intermediate.dense" in line))
    assert {"18%", "18.0 ms", "1.44 G", "80%", "arithmetic"} <= set(costliest)
    findings = "\n".join(lines[lines.index("Findings") :])
    assert re.findall(r"^\d\. (\S+), (\d+%)", findings, re.MULTILINE) == [("train.py:28", "30%"), ("train.py:35", "7%")]
    assert findings.endswith("Log less often.")


def test_a_bare_summary_has_no_empty_section_and_obeys_no_control_character():
    lines = summary(bare_profile(command="python \x1b[2J[red].py"))
    assert lines[0] == r"python \x1b[2J[red].py"
    assert not [line for line in lines if line.startswith(("Layers", "Your lines", "rank", "backward"))]
    assert lines[-2] == "Findings"


def test_tune_is_suggested_only_for_inference_that_is_mostly_the_model(store):
    def suggestion(profile):
        console = make_console(io.StringIO())
        print_next_command(console, profile, ScriptCommand(("python", "a b.py"), Path.cwd()), store)
        return console.file.getvalue()

    inference = bare_profile()
    assert suggestion(inference).endswith(" bench-runner tune --out fast -- python 'a b.py'\n")
    assert not suggestion(bare_profile(TRAINING_S | {Phase.FORWARD: 1.0}))
    assert not suggestion(bare_profile(INFERENCE_S | {Phase.OTHER: 1.0}))
    assert not suggestion(replace(inference, modules=[replace(inference.modules[0], method="generate")]))


def test_places_are_short(tmp_path):
    assert place(str(tmp_path / "src/net.py"), 3) == "src/net.py:3"
    assert place(str(tmp_path.parent / "net.py"), 3) == "../net.py:3"
    assert place("/home/ann/.venv/lib/python3.12/site-packages/demucs/apply.py", 3) == "site-packages/demucs/apply.py:3"


def test_a_long_layer_name_keeps_what_tells_it_apart():
    long = layer("decoder_blocks.4.tfc_tdf.blocks.{0-1}.tdf.conv")
    names = [layer_name(long, bare_profile(), max_length) for max_length in (None, 32, 20, 14)]
    assert names == [long.name, "decoder_blocks.4…{0-1}.tdf.conv", "…4…{0-1}.tdf.conv", "…4…{0-1}…conv"]
    assert layer_name(replace(long, module="Critic", name="head"), bare_profile()) == "Critic.head"


def test_the_timeline_opens_on_four_steps_and_draws_the_gaps_as_other():
    chart = timeline(training_profile())
    assert chart.layout["yaxis"]["ticktext"] == ["rank 0", "rank 1"]
    assert chart.layout["xaxis"]["range"] == pytest.approx([2200, 2600])
    bars = {trace["name"]: trace for trace in chart.traces}
    for phase, start_ms in (("loader", 0), ("backward", 50), ("other", 90)):
        assert bars[phase]["base"][:2] == pytest.approx([start_ms, start_ms + 100])
        assert bars[phase]["x"][0] == pytest.approx(1000 * TRAINING_S[phase])


def test_the_timeline_opens_where_every_rank_has_steps():
    late = rank(1, TRAINING_S, steps=50)
    late = replace(late, timeline=[span for span in late.timeline if span.step >= 45])
    chart = timeline(bare_profile(ranks=[rank(0, TRAINING_S, steps=50), late]))
    assert chart.layout["xaxis"]["range"] == pytest.approx([4500, 4900])


def test_the_timeline_names_a_phase_that_has_time_but_no_span():
    sampled = replace(bare_profile(), step_phases_s=INFERENCE_S | {Phase.LOADER: 0.1})
    assert "loader" in timeline(sampled).caption and "loader" not in timeline(training_profile()).caption


def test_a_long_timeline_is_cut_at_one_time_in_every_lane():
    chart = timeline(bare_profile(ranks=[rank(number, INFERENCE_S, steps=5000) for number in (0, 1)]))
    lanes = next(trace["y"] for trace in chart.traces if trace["name"] == "forward")
    assert lanes.count(0) == lanes.count(1) == 2000


def test_the_roofline_has_the_ceilings_and_each_layer_with_counted_work():
    profile = training_profile()
    traces = {trace["name"]: trace for trace in roofline(profile, grouped_layers(profile.layers)).traces}
    roof = traces["ceiling (cpu, float32, 2 threads)"]
    assert (roof["x"][1], roof["y"][1], traces["from the cache"]["x"][1]) == (10, 100, 2.5)
    assert roof["y"][0] == pytest.approx(10 * roof["x"][0])
    assert traces["bound by memory"]["x"] + traces["bound by memory"]["y"] == pytest.approx([0.5, 4])
    assert [len(traces[f"bound by {bound}"]["x"]) for bound in ("arithmetic", "memory", "python")] == [3, 1, 1]
    stalled = roofline(profile, [layer("stalled", time_s=3, bound=Bound.NEITHER)])
    assert "bound by neither" in [trace["name"] for trace in stalled.traces]
    assert roofline(profile, [layer("copy", flops=0)]) is None
