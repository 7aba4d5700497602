import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import QUICK, ROOT


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_sweeps_reproduces_and_reports(tmp_path, origin):
    if origin == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
        )
        (source,) = tmp_path.glob("*.whl")
    else:
        for name in ("bench_runner", "conf"):
            shutil.copytree(ROOT / name, Path("repository", name))
        for name in ("pyproject.toml", "README.md", ".gitignore"):
            shutil.copy(ROOT / name, "repository")
        commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.org commit -qm m"
        subprocess.run(commit, shell=True, cwd="repository", check=True)
        source = f"git+{(tmp_path / 'repository').as_uri()}"
    only_itself = ["--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *only_itself, source], check=True)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(["site/bin/bench-runner", *words], env=environment, text=True)

    assert str(tmp_path / "site/bench_runner/conf") in run("--info", "searchpath")
    run("-m", *QUICK, "chunk_size=32", "batch_size=1,2", "suite=inference", "name=first")
    assert "new/old" in run("reproduce", "first") and "2 ok" in run("report")
    assert "Plotly.newPlot" in Path("report.html").read_text()
    run("history", next(Path("outputs/xps").iterdir()).name, "--out", "history.html")
    assert "History of" in Path("history.html").read_text()
