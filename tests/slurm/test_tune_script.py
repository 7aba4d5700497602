import json
import sys
from pathlib import Path

import pytest

from tests.harness import COMPARED, write
from tests.slurm.jobs import job_ids, parquet

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

SCRIPT = """
import time, torch

class Waiting(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.02)  # which a trace leaves out
        return super().forward(x).tanh()

torch.manual_seed(0)
net = Waiting(4, 4).eval()
with open("sums.txt", "w") as file, torch.no_grad():
    for _ in range(3):
        print(net(torch.randn(2, 4)).sum().item(), file=file)
"""


def test_one_job_searches_and_exports_and_runs_the_script_both_ways(cli, store):
    write("infer.py", SCRIPT)
    words = [*COMPARED, "optimize=default,jit", "launcher=slurm", "--budget", "2min", "--out", "fast"]
    answer = json.loads(cli("tune", *words, "--format", "json", "--", sys.executable, "infer.py").out)
    (job,) = job_ids(store)
    assert set(parquet(store).slurm_job_id) == {job}
    assert (answer["script"]["fast_calls"], answer["script"]["outputs"][0]["is_same"]) == (3, True)
    assert Path("fast/run.py").exists() and not Path("sums.txt").exists()


TRAIN = """
import torch

net = torch.nn.Linear(4, 1)
for _ in range(10):
    net(torch.randn(2, 4)).sum().backward()
"""


def test_a_training_script_is_searched_in_a_job(cli, store):
    write("train.py", TRAIN)
    words = ["suite=train", "precision=fp32", "optimize=default", "launcher=slurm", "--budget", "5s", "--out", "fast"]
    answer = json.loads(cli("tune", *words, "--format", "json", "--", sys.executable, "train.py").out)
    assert len(job_ids(store)) == 1
    assert (answer["changes"], answer["runs"]) == ([], 2)
    assert Path("fast/run.py").exists()
