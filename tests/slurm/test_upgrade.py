"""Jobs that a release queued start after bench-runner has been upgraded in place."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from bench_runner.store.store import Store
from tests.harness import COMPARED, ROOT
from tests.slurm.jobs import DETACHED, NET, assert_complete, write_model

pytestmark = pytest.mark.slurm
FORMAT_1 = "a3e01413d62e3c1cd4502c109a24e03ecbcbb2d5"


def test_a_sweep_a_tuning_and_a_comparison_that_the_release_queued(cli, store, cluster):
    archive = subprocess.run(["git", "archive", FORMAT_1, "bench_runner", "conf"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history, for the released code")
    Path("site").mkdir()
    subprocess.run(["tar", "-xC", "site"], input=archive.stdout, check=True)
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}

    def released(*words):
        subprocess.run([sys.executable, "-m", "bench_runner", *words], env=environment, check=True)

    write_model()
    released(*NET, "name=before", "output_dir=others")
    queue = ["launcher=slurm", "launcher.wait=false", "output_dir=others"]
    with cluster.paused():
        released(*DETACHED, "batch_size=1,2,3", "launcher.jobs=2")
        released("tune", *NET, *COMPARED, "precision=fp32", "--max-size=2", *queue, "name=tuning")
        released("compare", "before", "--live", "--format=json", *queue)
        shutil.rmtree("site")
        for name in ("bench_runner", "conf"):
            shutil.copytree(ROOT / name, Path("site", name))
        shutil.copy(ROOT / "pyproject.toml", "site")
    cluster.wait_until_empty()

    assert_complete(store, 3)
    assert "Best throughput: batch_size=" in cli("status", "--follow", "tuning", "output_dir=others").out
    assert '"status_b": "ok"' in cli("status", "--follow", Store("others").latest_sweep().id, "output_dir=others").out
    assert "added_columns" in pandas.read_parquet(store.results_path)  # so it was today's code that ran
