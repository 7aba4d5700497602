"""Writes the store that stands for today's format: `python -m tests.compatibility.write_store`, as root.

Run it once for each new format. A store that has been released is never written again.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from bench_runner.store.json_files import FORMAT
from tests.cluster import started
from tests.harness import ROOT, write

PROJECT = Path("/srv/project")  # A store names its folders, so they are ones that mean nothing.
NET = """from torch import nn


def build(width, norm=None):
    return nn.Linear(4, width)
"""
QUICK = "-m device=cpu threads=1 timing.warmup=3 timing.iterations=3 timing.processes=2"
AUDIO = "model=waveunet model.width=4 model.depth=2 chunk_size=50ms"
OWN = "model=custom model.target=net.py:build model.input=[batch,4] +model.kwargs.norm=null"
SWEEPS = {
    "audio": f"{AUDIO} suite=[inference,train,track] suite.track.length=0.2s precision=fp32,amp_bf16",
    "own": f"{OWN} +model.kwargs.width=2 suite=inference optimize=jit",
    "loop": f"{AUDIO} suite=pipeline data.workers=0 data.items=8 timing.iterations=40",
    "stopped": f"{OWN} +model.kwargs.width=3,-1,5 suite=inference fail_fast=true",
    "cluster": f"{AUDIO} suite=inference batch_size=2,3 launcher=slurm",
}


def main():
    kept = Path(__file__).with_name(f"format-{FORMAT}")
    assert not kept.exists() and not PROJECT.exists()
    write(PROJECT / "net.py", NET)
    (PROJECT / ".git").mkdir()
    with started() as cluster:
        for name, overrides in SWEEPS.items():
            command = [sys.executable, "-m", "bench_runner", *QUICK.split(), *overrides.split(), f"name={name}"]
            done = subprocess.run(command, cwd=PROJECT, env=os.environ | {"SLURM_CONF": cluster.conf})
            assert done.returncode == (name == "stopped")
        cluster.wait_until_empty()
    shutil.copytree(PROJECT / "outputs", kept, ignore=shutil.ignore_patterns("*.pkl", "*.sh", "*.out"))
    shutil.rmtree(PROJECT)
    for log in kept.rglob("*.log"):
        log.write_text(re.sub(f"{re.escape(sys.base_prefix)}|{re.escape(str(ROOT))}", "...", log.read_text()))


if __name__ == "__main__":
    main()
