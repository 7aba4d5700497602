"""`tune` on an unedited training script, from the command to run.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import write

TRAIN = """
import sys, time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((3,), index / 16)

torch.manual_seed(int(sys.argv[1]))
net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, foreach=False)
loader = torch.utils.data.DataLoader(Slow(), batch_size=4, shuffle=True)
for epoch in range(6):
    for batch in loader:
        optimizer.zero_grad()
        (net(batch) - batch).square().mean().backward()
        time.sleep(0.04)
        optimizer.step()
torch.save(net.state_dict(), "net.pt")
"""


@pytest.mark.slow
def test_a_starved_script_gets_workers_and_trains_the_same_weights(cli, monkeypatch):
    monkeypatch.setattr("bench_runner.tuning.training.search._MOST_PAIRS", 3)
    monkeypatch.setattr("bench_runner.tuning.training.candidates._MOST_WORKERS", 1)
    monkeypatch.setattr("bench_runner.tuning.training.screening._SURE_GAIN", 1)
    write("train.py", TRAIN)
    write("net.pt", "mine")
    words = ["precision=fp32", f"threads={torch.get_num_threads()}", "--out", "fast", "--format", "json"]
    answer = json.loads(cli("tune", *words, "--", sys.executable, "train.py", "1").out)
    (loader,) = answer["setting"]["loaders"].values()
    assert loader["num_workers"] and loader["persistent_workers"]
    assert (answer["curve"]["steps"], answer["curve"]["is_exact"]) == (24, True)
    assert f"{answer['script']['speedup']:.2f}x" in Path("fast/README.md").read_text()
    assert Path("net.pt").read_text() == "mine"
    assert not [file for file in Path("fast").rglob("*.*") if str(Path.cwd()).encode() in file.read_bytes()]
    cli("check", "fast", code=2)

    weights = []
    for runner in ([], ["fast/run.py"]):
        subprocess.run([sys.executable, *runner, "train.py", "2"], check=True)
        weights.append(torch.load("net.pt"))
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=0)


def test_a_script_without_a_step_is_an_error(cli):
    write("infer.py", "import torch\ntorch.nn.Linear(2, 2)(torch.ones(2))\n")
    assert "backward()" in cli("tune", "suite=train", "--", sys.executable, "infer.py", code=1).err


@pytest.mark.parametrize(
    "words", [["batch_size=4"], ["precision=int8"], ["optimize=openvino"], ["--max-latency", "1s"]], ids=" ".join
)
def test_what_the_script_decides_is_refused_before_it_runs(cli, words):
    write("train.py", "raise SystemExit('It ran.')")
    cli("tune", "suite=train", *words, "--", sys.executable, "train.py", code=2)
