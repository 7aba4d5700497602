"""What users wait for, interleaved with a released commit, so that the machine's drift cancels."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench.targets.commands import ENVIRONMENT, TINY, cost_of, run
from tests.bench.targets.test_5_store import RUNS, add_sweep  # noqa: F401
from tests.harness import ROOT

pytestmark = pytest.mark.benchmark

RELEASE = os.environ.get("RELEASE", "766b866")
ROUNDS = int(os.environ.get("ROUNDS", 3))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, for {RELEASE}")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "bench_runner"], check=True)
    return folder


@pytest.fixture
def against_release(row, release, monkeypatch):
    """Adds a row for each figure that `measure` returns. Afterwards, and before, commands run the release."""
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", str(release))

    def compare(measure, most):
        figures = {release: [], ROOT: []}
        for round_ in range(ROUNDS):
            for code in (ROOT, release) if round_ % 2 else (release, ROOT):
                ENVIRONMENT["PYTHONPATH"] = str(code)
                figures[code].append(measure())
        ENVIRONMENT["PYTHONPATH"] = str(release)
        for what in figures[ROOT][0]:
            now, before = ([by_name[what] for by_name in figures[code]] for code in (ROOT, release))
            ratio = statistics.median(a / b for a, b in zip(now, before, strict=True))
            measured = f"{statistics.median(now):.3g} s against {statistics.median(before):.3g} s: {ratio:.2f} times"
            row(f"{what}, against {RELEASE}", measured, f"{most} times", ratio <= most)

    return compare


def in_new_store(*words):
    seconds = run(*words).seconds
    shutil.rmtree("outputs")
    return seconds


@pytest.mark.parametrize(("suite", "name"), [("inference", "inference"), ("default", "inference and train")])
def test_each_further_experiment(against_release, suite, name):
    def measure():
        first_s = in_new_store(*TINY, f"suite={suite}")
        all_s = in_new_store(*TINY, f"suite={suite}", "seed=range(200)")
        return {f"Each further experiment, {name}": (all_s - first_s) / 199}

    against_release(measure, most=1.1)


def test_starting_and_planning(against_release):
    grid = ["batch_size=range(1,251)", "precision=fp32,amp_bf16", "optimize=default,compile"]

    def measure():
        return {
            "`--help`": run("--help").seconds,
            "A sweep of one experiment": in_new_store(*TINY),
            "Planning 1,000 experiments": in_new_store("-m", *grid, "dry_run=true"),
        }

    against_release(measure, most=2)


@pytest.mark.parametrize("sweep_size", [1000, 50])
def test_reading_a_store(against_release, add_sweep, sweep_size):  # noqa: F811
    for _ in range(RUNS // sweep_size):
        add_sweep(sweep_size)
    os.sync()

    def measure():
        for path in Path("outputs").glob("*.parquet"):
            path.unlink()
        figures = {"`collect` from nothing": run("collect").seconds}
        figures |= {f"`{command}`": run(command).seconds for command in ("show", "status", "list")}
        figures["`load()`"] = cost_of(sys.executable, "-c", "import bench_runner; bench_runner.load()").seconds
        add_sweep(1)
        figures["`collect` after one new run"] = run("collect").seconds
        return {f"{what}, with {RUNS:,} runs in sweeps of {sweep_size:,}": s for what, s in figures.items()}

    against_release(measure, most=2)
