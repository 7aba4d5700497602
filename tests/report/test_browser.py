"""The report, in a real browser."""

import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import pytest

import bench_runner
from bench_runner.report.html.page import write_report
from bench_runner.report.html.profile_page import write_profile_page
from bench_runner.store.rows import Entry
from bench_runner.store.selection import select
from bench_runner.store.store import Store
from tests.harness import COMPARED, QUICK, clocked, delayed, known, steps
from tests.report.profiles import TRAINING_S, bare_profile, layer, rank, training_profile
from tests.stored import store_sweep

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or CHROMIUM=its path"),
]

HOSTILE = '</script><script>window.pwned=1</script><img src=x onerror="window.pwned=1"><a href="//x">[red]</a>'


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened(browser, path, width=1400):
    """Fails on any console error, and on any request but that for the file itself."""
    problems = []
    address = path.absolute().as_uri()
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url != address and problems.append(request.url))
        page.goto(address)
        drawn(page)
        yield page
        assert not page.evaluate("window.pwned") and not problems


def drawn(page):
    """The titles of the visible sections of charts, once each of their charts has marks."""
    page.evaluate("drawing")
    marks = ".point, .bars path, .heatmaplayer image"
    assert all(plot.locator(marks).count() for plot in page.locator(".plot").all())
    return page.locator("section.charts:visible h2").all_inner_texts()


def cells(page, heading):
    place = page.locator("th").all_inner_texts().index(heading) + 1
    return page.locator(f"tr.figures td:nth-child({place})").all_inner_texts()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A store of real sweeps, with failures among them."""
    folder = tmp_path_factory.mktemp("report")
    common = {"output_dir": folder, "workdir": folder, "progress": False}
    model = [*clocked("SlowInFp32", mib=4, fits_up_to_mib=8), "model.label=slow", "suite=inference"]
    first = bench_runner.sweep(
        *COMPARED, *model, batch_size=[1, 2, 4], precision=["fp32", "bf16"], name="main", **common
    )
    bench_runner.reproduce(first.signature[0], **common)
    bench_runner.sweep(*QUICK, *known("Misbehaves", how="own_error"), "model.label=broken", "suite=inference", **common)
    loop = [*steps(forward_s=0.03), *delayed(read_s=0.01), "model.label=loop", "suite=pipeline", "timing.iterations=24"]
    bench_runner.sweep(*QUICK, *loop, "data.workers=0,2", profile=True, **common)
    return Store(folder)


def test_a_report_of_real_sweeps(browser, results, cli, tmp_path):
    cli("report", "--all", f"output_dir={results.root}")
    with opened(browser, tmp_path / "report.html") as page:
        assert page.locator("h2").all_inner_texts()[:2] == ["Recommendation", "Failures and warnings"]
        assert "precision=bf16" in page.inner_text("#recommendation") and "bug number 1" in page.inner_text("#warnings")
        charts = ["Throughput", "Speed and memory", "Speed-ups", "What fits", "Where the memory goes"]
        charts += ["A training step", "Operators"]
        assert drawn(page) == [*charts, "Telemetry", "History"]

        page.select_option("#status", "oom")
        assert (cells(page, "batch"), cells(page, "precision")) == (["4"], ["fp32"])
        about = page.inner_text("tr.about")
        assert "out of memory" in about and f"bench-runner reproduce {cells(page, 'signature')[0]}" in about
        page.select_option("#status", "")
        page.fill("#search", "SLOW bf16")
        assert cells(page, "batch") == ["1", "2", "4"]
        for expected in (["2.00 MiB", "4.00 MiB", "8.00 MiB"], ["8.00 MiB", "4.00 MiB", "2.00 MiB"]):
            page.get_by_role("button", name=re.compile("^memory( .)?$")).click()
            assert cells(page, "memory") == expected
        page.fill("#search", "")
        page.select_option("#model", "loop")
        assert "Speed-ups" not in drawn(page) and "A training step" in drawn(page) and len(cells(page, "model")) == 2


def test_a_chart_with_no_data_is_left_out_and_a_phone_needs_no_sideways_scrolling(browser, results):
    path = bench_runner.write_report("main", output_dir=results.root)
    with opened(browser, path, width=380) as page:
        assert drawn(page) == [
            "Throughput",
            "Speed and memory",
            "Speed-ups",
            "What fits",
            "Where the memory goes",
            "History",
        ]
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        plotted = page.evaluate("document.querySelector('.plot').data")
    rows = bench_runner.load("main", output_dir=results.root).query("precision == 'bf16'")
    line = next(trace for trace in plotted if trace["name"] == "bf16")
    assert line["y"] == list(rows.throughput) and line["x"] == ["1", "2", "4"]
    assert line["error_y"]["array"] == pytest.approx(list(rows.batch_size / rows.time_low_s - rows.throughput))


@pytest.mark.parametrize("width", [1400, 380])
def test_a_study_fills_its_lines_and_nothing_covers_a_legend_or_a_label(browser, width):
    def figures(row):
        model = row["config"]["model"]
        return {"time_s": model["width"] / 1000, "peak_memory_bytes": model["depth"] * row["batch_size"] * 2**20}

    store_sweep(
        "model=waveunet", "model.width=4,8", "model.depth=2,3", "batch_size=1,2", "suite=inference", figures=figures
    )
    with opened(browser, bench_runner.write_report(), width) as page:
        whole = page.locator("#charts").bounding_box()
        lines = {}
        for card in page.locator(".charts .card").all():
            box = card.bounding_box()
            lines.setdefault(round(box["y"]), []).append(box)
            toolbar = card.locator(".modebar").bounding_box()
            assert box["y"] <= toolbar["y"] and not overlap(toolbar, card.locator(".legend").bounding_box())
        for boxes in lines.values():
            assert sum(box["width"] + 12 for box in boxes) - 12 == pytest.approx(whole["width"], abs=2)
            assert len({round(box["height"]) for box in boxes}) == 1
        labels = [label.bounding_box() for label in page.locator(".annotation-text").all()]
        assert len(labels) == 8 and not any(overlap(a, b) for a, b in combinations(labels, 2))


def test_users_text_stays_text(browser, warm_server):
    model = {"label": HOSTILE, "kwargs": {"how": "own_error", "at_batch": 3, "unless": [HOSTILE, "=1+1"]}}
    bench_runner.sweep(*QUICK, *known("Misbehaves"), model=model, batch_size=[1, 2, 3], suite="inference", name=HOSTILE)
    with opened(browser, bench_runner.write_report()) as page:
        assert page.inner_text("h1") == HOSTILE and set(cells(page, "model")) == {HOSTILE}
        assert HOSTILE.replace(" ", "") in "".join(page.locator(".legendtext").all_text_contents()).replace(" ", "")
        assert not page.locator("img, .plot a[*|href]").count()


def test_ten_thousand_rows(browser, results, tmp_path):
    real = select(results, "main")
    entries = []
    for number in range(10_000):
        row = real.rows[number % len(real.entries)]
        batch_size = number // 100 + 1
        config = row["config"] | {"batch_size": batch_size, "seed": number % 100}
        entries.append(Entry(row | {"signature": f"{number:012x}", "batch_size": batch_size, "config": config}))
    write_report(results, replace(real, entries=entries), tmp_path / "large.html")
    with opened(browser, tmp_path / "large.html") as page:
        assert page.inner_text("#count") == "1 to 100 of 10,000" and page.locator("*").count() < 20_000
        page.click("#next")
        assert cells(page, "signature")[0] == f"{100:012x}"
        page.fill("#search", f"{9999:012x}")
        assert cells(page, "batch") == ["100"]


def label_boxes(page):
    return [label.bounding_box() for label in page.locator("#roofline .annotation .bg").all()]


def overlap(a, b):
    in_x = a["x"] < b["x"] + b["width"] and b["x"] < a["x"] + a["width"]
    return in_x and a["y"] < b["y"] + b["height"] and b["y"] < a["y"] + a["height"]


@pytest.mark.parametrize("width", [1400, 380])
def test_a_profile(browser, tmp_path, width):
    write_profile_page(training_profile(), tmp_path / "profile.html")
    with opened(browser, tmp_path / "profile.html", width) as page:
        assert page.locator("#findings .place").all_inner_texts() == ["train.py:28", "train.py:35"]
        widths = [part.bounding_box()["width"] for part in page.locator(".stack span").all()]
        assert [part / sum(widths) for part in widths] == pytest.approx([0.3, 0.02, 0.18, 0.36, 0.04, 0.1], abs=0.005)
        assert (
            page.locator("#timeline .ytick").count() == 2
            and page.locator("#roofline .scatterlayer .point").count() == 5
        )
        labels = label_boxes(page)
        assert len(labels) == 5 and not any(overlap(a, b) for a, b in combinations(labels, 2))
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        lanes = page.locator("#timeline .nsewdrag")
        lanes.scroll_into_view_if_needed()
        box = lanes.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20, steps=3)
        page.mouse.up()
        page.wait_for_timeout(200)
        shown_ms = page.evaluate("document.querySelector('#timeline .plot').layout.xaxis.range")
        assert shown_ms == pytest.approx([2300, 2400], abs=5)


def test_a_profile_of_one_step_without_layers_or_findings(browser, tmp_path):
    write_profile_page(bare_profile(), tmp_path / "profile.html")
    with opened(browser, tmp_path / "profile.html") as page:
        sections = [section.get_attribute("id") for section in page.locator("section").all()]
        assert sections == ["findings", "phases", "timeline", "modules"] and not page.locator(".finding").count()


def test_users_text_in_a_profile_stays_text(browser, tmp_path):
    profile = training_profile()
    hostile = replace(
        profile,
        command=HOSTILE,
        device=HOSTILE,
        notes=[HOSTILE],
        modules=[*profile.modules, replace(profile.modules[0], name=HOSTILE, file=HOSTILE, share=0.0)],
        lines=[replace(profile.lines[0], code=HOSTILE, callee=HOSTILE)],
        findings=[replace(profile.findings[0], what=HOSTILE, file=HOSTILE, fix=f"`{HOSTILE}`")],
        ranks=[rank(0, TRAINING_S, steps=2, thread="<a href='//x'>y</a>", label=HOSTILE)],
        layers=[layer("<a href='//x'>y</a>", kind=HOSTILE), *(layer(f"n{index}", time_s=1e-3) for index in range(20))],
        ceilings=[replace(profile.ceilings[0], device=HOSTILE)],
    )
    write_profile_page(hostile, tmp_path / "profile.html")
    with opened(browser, tmp_path / "profile.html") as page:
        assert page.locator("#layers tbody tr:visible").count() == 12
        page.click("#layers button.more")
        assert page.locator("#layers tbody tr:visible").count() == 21
        assert page.inner_text("#findings").count(HOSTILE) == 3 and page.inner_text("#lines").count(HOSTILE) == 2
        for label in ("#timeline .ytick", "#roofline .annotation-text"):
            assert page.locator(label).first.text_content() == "<a href='//x'>y</a>"
        page.evaluate("Plotly.Fx.hover(document.querySelector('#roofline .plot'), [{curveNumber: 2, pointNumber: 0}])")
        assert HOSTILE in page.locator("#roofline .hovertext").text_content()
        assert not page.locator("img, a[href], svg a").count()
