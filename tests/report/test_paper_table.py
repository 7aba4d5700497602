"""Tables for a paper, from stored rows."""

import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest

import bench_runner
from bench_runner.report.paper.digits import plain_number, with_interval
from bench_runner.report.paper.latex import escape
from tests.harness import known
from tests.stored import command, store_sweep

MODEL = [*known("Scales"), "suite=inference"]
STUDY = ["model=waveunet", "suite=inference", "model.width=8,16", "model.depth=2,3", "chunk_size=2s,500ms"]
HOSTILE = r"[a]_b 50% $x^2$ & #1 {\bf} ~ <|> -- \input{x}"
needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex with booktabs, and pdftotext"
)


def timed(time_s, share=0.01):
    return {"time_s": time_s, "time_low_s": time_s * (1 - share), "time_high_s": time_s * (1 + share)}


def study(row):
    model = row["config"]["model"]
    size = model["width"] * model["depth"]
    seconds = float(row["chunk_size"].removesuffix("s"))
    if (size, seconds) == (48, 2):
        return {"status": "oom", "error": "Out of memory."}
    facts = {"parameters": size * 100_000, "flops": size * seconds * 1e9, "input_shape": [1, 2, int(8000 * seconds)]}
    return timed(size * seconds / 1000) | facts


def table(*words):
    """The cells of the Markdown table, with its headings first, and its notes."""
    body, _, notes = command("show", "--format", "markdown", *words).out.partition("\n\n")
    headings, _, *lines = (line[2:-2].split(" | ") for line in body.splitlines())
    return [headings, *lines], notes


def column(heading, *words):
    (headings, *lines), _ = table(*words)
    return [line[headings.index(heading)] for line in lines]


def bold(heading, *words):
    return [cell.startswith("**") for cell in column(heading, *words)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("value", "low", "high", "expected"),
    [
        (12.345, 11.98, 12.71, "12.3 ± 0.4"),
        (12.345, 12.22, 12.47, "12.35 ± 0.13"),
        (1234.5, 1180, 1290, "1,230 ± 60"),
        (9.97, 9.5, 10.44, "10.0 ± 0.5"),
        (18.02, 17.724, 18.316, "18.0 ± 0.3"),
        (5.0, 4.9999999, 5.0000001, "5.000 ± 0.001"),
        (12.3, 9.4, 19.2, "12 [9, 20]"),
        (12.3, 1.0, 150.0, "12 (too noisy)"),
        (2.0, 2.0, 2.0, "2.00 "),
    ],
)
def test_the_digits_suit_the_interval(value, low, high, expected):
    assert " ".join(with_interval(value, low, high)) == expected


@pytest.mark.quick
def test_a_number_without_an_interval():
    numbers = [1234567, 1234.5, 99.96, 0.012345, -3.14159, 2.5e-7, 0.0]
    assert list(map(plain_number, numbers)) == ["1,234,567", "1,234", "100", "0.0123", "-3.14", "2.5e-07", "0"]


@pytest.mark.quick
def test_a_study_has_its_keys_and_its_figures_with_units():
    store_sweep(*STUDY, figures=study)
    (headings, *lines), notes = table()
    assert headings[:6] == ["Width", "Depth", "Chunk", "Params (M)", "FLOPs (G)", "Time (ms)"]
    assert lines[0][:6] == ["8", "2", "2s", "1.60", "32.0", "**32.0** ± 0.4"]
    assert lines[6][:6] == ["16", "3", "2s", "\N{EN DASH}", "\N{EN DASH}", "out of memory"] and "Some CPU" in notes
    assert "waveunet, depth 3," in table("--where", "model.depth=3")[1]
    assert bench_runner.format_table(format="markdown") == command("show", "--format", "markdown").out


@pytest.mark.quick
def test_a_pivot_has_each_row_in_one_cell():
    store_sweep(*STUDY, figures=study)
    (headings, *lines), _ = table("--pivot", "chunk_size")
    assert headings == ["Width", "Depth", "Params (M)", "Time (ms), chunk 0.5s", "Time (ms), chunk 2s"]
    assert lines[0] == ["8", "2", "1.60", "**8.00** ± 0.08", "**32.0** ± 0.4"]
    assert lines[3] == ["16", "3", "4.80", "24.00 ± 0.24", "out of memory"]
    # The depth is not asked for, and comes all the same, or two rows would share a cell.
    (headings, *lines), _ = table("--pivot", "chunk_size", "--columns", "model.width,flops")
    assert set(headings[:2]) == {"Width", "Depth"} and [line[2] for line in lines] == ["8.00", "12.0", "16.0", "24.0"]
    assert "out of memory" in command("show", "--pivot", "model.depth").out


@pytest.mark.quick
def test_repeated_runs_get_a_line_each():
    for time_s in (1.0, 3.0):
        store_sweep(*MODEL, "batch_size=1,2", figures=lambda row, s=time_s: {"time_s": s * row["batch_size"]})
    (headings, *lines), _ = table("--all", "--pivot", "batch_size")
    assert headings[0] == "Run"
    assert [[cell.strip("*") for cell in line] for line in lines] == [["1", "1.00", "2.00"], ["2", "3.00", "6.00"]]


@pytest.mark.quick
def test_the_best_is_verified_and_ties_are_within_the_interval():
    by_precision = {
        "fp32": timed(1.0, share=0.05),
        "amp_bf16": timed(1.08, share=0.05) | {"verification": "passed", "relative_error": 0.0},
        "tf32": timed(1.3) | {"verification": "passed", "relative_error": 0.0},
        "bf16": timed(0.5),
        "fp16": timed(0.1) | {"status": "mismatch", "error": "Wrong."},
    }
    store_sweep(*MODEL, f"precision={','.join(by_precision)}", figures=lambda row: by_precision[row["precision"]])
    assert bold("Time (s)") == [True, True, False, False, False]
    assert column("Time (s)")[3:] == ["0.500 ± 0.005 ᵃ", "wrong output"]


@pytest.mark.quick
def test_only_rows_that_do_the_same_work_compete():
    store_sweep(*known("Scales"), "batch_size=1,4", figures=lambda row: timed(row["batch_size"] ** 0.5))
    assert column("Benchmark") == ["inference", "inference", "train", "train"]
    assert not any(bold("Time (s)") + bold("Memory (MiB)"))
    assert bold("Throughput (items/s)") == [False, True, False, True]
    store_sweep(*MODEL, "seed=0,1", figures=lambda row: timed(1 + row["seed"]) | {"device_name": f"GPU {row['seed']}"})
    assert column("Device") == ["GPU 0", "GPU 1"] and not any(bold("Time (s)"))


@pytest.mark.quick
def test_footnotes_stand_at_the_figures_that_they_concern():
    def figures(row):
        return {"flops": 128.0, "flops_partial": row["seed"] == 0, "cpu_shared": row["seed"] == 1, "time_s": 1.0}

    store_sweep(*MODEL, "seed=0,1", figures=figures)
    (_, *lines), notes = table("--columns", "peak_memory_bytes,flops,time_s")
    assert lines == [["1.00", "≥ 128 ᵃ", "1.00"], ["1.00", "128", "1.00 ᵇ"]]
    assert re.search("ᵃ Partial", notes) and re.search("ᵇ .*another program", notes)


@pytest.mark.quick
def test_a_failure_shows_in_any_choice_of_columns():
    store_sweep(*STUDY, figures=study)
    assert column("Status", "--columns", "model.width,parameters").count("oom") == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["--pivot", "model.widht"], "model.width"),
        (["--pivot", "time_s"], "chunk_size"),
        (["--pivot", "chunk_size", "--format", "csv"], "latex"),
    ],
)
def test_a_wrong_pivot_is_refused(words, hint):
    store_sweep(*STUDY, figures=study)
    assert hint in command("show", *words, code=2).err


def compiled(body, preamble=r"\usepackage{booktabs}"):
    """The text of the document, and its log."""
    document = f"\\documentclass{{article}}{preamble}\\begin{{document}}\n{body}\n\\end{{document}}"
    Path("paper.tex").write_text(document, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"], capture_output=True)
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0, log[-2000:]
    return subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], encoding="utf-8"), log


@needs_latex
def test_the_tables_compile_and_fit_the_page():
    store_sweep(*STUDY, figures=study)
    body = ""
    for words in ([], ["--pivot", "chunk_size"], ["--pivot", "model.width", "--columns", "flops,time_s,throughput"]):
        body += f"\\begin{{table}}\\centering\n{command('show', '--format', 'latex', *words).out}\\end{{table}}\n"
    text, log = compiled(body, preamble=r"\usepackage{booktabs,graphicx}")
    assert re.search(r"16 +3 +4\.80 +24\.00 ± 0\.24 +out of memory", text) and "Overfull" not in log


@needs_latex
def test_users_text_stays_text_in_latex():
    labels = [HOSTILE, "*größe β 模型 🙂"]
    store_sweep(*MODEL, "seed=0,1", figures=lambda row: {"model": labels[row["seed"]]})
    text, _ = compiled(command("show", "--format", "latex", "--columns", "model").out)
    text = unicodedata.normalize("NFKC", text)
    assert all(part in text for part in ("[a]", "50% $x", "& #1 {\\bf}", "<|> -- \\input{x}"))
    assert "*größe β [U+6A21][U+578B] [U+1F642]" in text


@needs_latex
@pytest.mark.slow
def test_any_character_compiles():
    store_sweep(*MODEL, figures=lambda row: {"model": "模"})
    codes = [*range(0x3100), *range(0xFB00, 0xFB10), 0xD800, 0xFEFF, 0x10FFFF]
    lines = [escape("".join(map(chr, codes[start : start + 8]))) for start in range(0, len(codes), 8)]
    text, _ = compiled(command("show", "--format", "latex").out + "\n\n".join(lines))
    assert "[U+10FFFF]" in text
