import re
import subprocess
from pathlib import Path

import pytest

from tests.harness import write
from tests.report.test_paper_table import compiled, needs_latex
from tests.slurm.jobs import parquet

pytestmark = [pytest.mark.slurm, needs_latex]

STUDY = """
# @package _global_
defaults:
  - override /model: waveunet
  - override /suite: inference
  - override /launcher: slurm
name: size
device: cpu
threads: 1
timing: {warmup: 1, iterations: 3, processes: 2}
launcher: {wait: true}
width: 8
model:
  width: ${width}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      width: 4,12
      model.depth: 2,3
      chunk_size: 100ms,300ms
"""


def test_a_study_goes_from_its_file_to_a_table_and_a_figure(cluster, cli, store):
    write("conf/experiment/size.yaml", STUDY.lstrip())
    cli("--config-dir", "conf", "+experiment=size")
    rows = parquet(store)
    assert list(rows.status) == ["ok"] * 8 and rows.slurm_job_id.notna().all()

    table = cli("show", "size", "--pivot", "chunk_size", "--format", "latex").out
    text, _ = compiled(table, preamble=r"\usepackage{booktabs,graphicx}")
    assert re.findall(r"^ *(\d+) +(\d) ", text, re.MULTILINE) == [("4", "2"), ("4", "3"), ("12", "2"), ("12", "3")]

    cli("report", "size", "--x", "chunk_size", "--y", "time_s", "--by", "width", "--out", "figure.pdf")
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    labels = subprocess.check_output(["pdftotext", "figure.pdf", "-"], text=True).lower()
    assert "width" in labels and "depth" in labels and "time" in labels
