"""The gate says yes only with grounds."""

import json
from pathlib import Path

import pandas
import pytest
import torch

from tests.harness import ROOT, VERIFIED, write
from tests.repository import OWN, commit, edit, fingerprint

GATE = ["gate", "--live", "--a-ref", "HEAD~1", "--b-ref", "HEAD", "--fail-above", "5%"]
WAITS = f"""
import sys, torch
sys.path.append({str(ROOT / "tests")!r})
from fake_clock import spend
class Net(torch.nn.Module):
    def __init__(self, seconds=0.004):
        super().__init__()
        self.seconds, self.extra = seconds, torch.nn.Parameter(torch.zeros(()))
    def forward(self, x):
        spend(self.seconds + self.extra.item())
        return x
"""


@pytest.fixture(autouse=True)
def project(store, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")


def record(cli, *model, name="gate", code=0):
    cli(
        *OWN,
        *(model or ["model.target=net.py:Net"]),
        f"timing.processes={1 if name == 'gate' else 4}",
        f"name={name}",
        code=code,
    )


def ratio_of(cli, code):
    (line,) = json.loads(cli("compare", *GATE, "--format", "json", code=code).out)
    return line["ratio"]


@pytest.mark.slow
def test_each_side_has_its_own_hydra_file(cli):
    write("net.py", WAITS)
    write("conf/model/net.yaml", "_target_: net.Net\nseconds: 0.004")
    commit()
    cli(
        *(word for word in OWN if word != "model=custom"),
        "model=hydra",
        "model.config=conf/model/net.yaml",
        "name=gate",
    )
    write("conf/model/net.yaml", "_target_: net.Net\nseconds: 0.008")
    commit()
    assert ratio_of(cli, code=1) == pytest.approx(2, rel=0.01)


def test_each_side_has_its_own_checkpoint(cli):
    write("net.py", WAITS)
    torch.save({"extra": torch.tensor(0.0)}, "weights.pt")
    commit()
    record(cli, "model.target=net.py:Net", "model.checkpoint=weights.pt")
    torch.save({"extra": torch.tensor(0.002)}, "weights.pt")
    commit()
    assert ratio_of(cli, code=1) == pytest.approx(1.5, rel=0.01)


def test_a_row_that_a_cannot_run_decides_nothing(cli):
    edit(mib=2**30)
    commit()
    edit()
    commit()
    record(cli)
    assert "could not decide" in cli("compare", *GATE, code=3).out
    assert "did not require a verdict" in cli("compare", *GATE, "--no-require-verdict").out


def test_a_limit_that_stored_runs_cannot_decide_is_refused(cli):
    edit()
    record(cli, name="before")
    record(cli, name="after")
    assert "Add --live" in cli("compare", "before", "after", "--fail-above", "5%", code=2).err


def test_a_quicker_b_with_a_wrong_output_fails(cli):
    net = WAITS.replace("return x", "return x @ torch.eye(4) * (1 + {} * torch.is_autocast_enabled('cpu'))")
    write("net.py", net.format(0))
    commit()
    record(cli, "model.target=net.py:Net", "precision=amp_bf16", *VERIFIED[-1:])
    write("net.py", net.format(1).replace("0.004", "0.001"))
    commit()
    (line,) = json.loads(cli("compare", *GATE, "--format", "json", code=1).out)
    assert (line["status_a"], line["status_b"], line["gate"]) == ("ok", "mismatch", "failed")


def test_a_disturbed_run_gives_no_verdict(cli):
    edit()
    record(cli, name="before")
    edit(seconds=0.001)
    record(cli, name="after")
    table = pandas.read_parquet("outputs/results.parquet").query("sweep_name == 'before'")
    for is_shared, code in ((False, 0), (True, 3)):
        table.assign(cpu_shared=is_shared).to_parquet("before.parquet")
        out = cli("compare", "before.parquet", "after", "--fail-above", "50%", code=code).out
    assert "had a shared CPU" in " ".join(out.split())
    assert "4.00 ms" not in cli("history", table.signature.item(), "--from", "before.parquet").out
    table.assign(cpu_shared=False).to_parquet("before.parquet")
    assert "4.00 ms" in cli("history", table.signature.item(), "--from", "before.parquet").out


@pytest.mark.parametrize("cache", ["table.local", "cache.local/table"])
@pytest.mark.parametrize("size", [1, 2**26 + 1], ids=["copied", "linked"])
def test_an_old_commit_leaves_the_work_trees_cache_alone(cli, cache, size):
    writes = f"\nimport pathlib; (pathlib.Path(__file__).parent / {cache!r}).write_text('old')"
    write("net.py", WAITS + writes)
    commit()
    write("net.py", WAITS)
    commit()
    record(cli)
    write(cache, "n" * size)
    before = fingerprint()
    assert ratio_of(cli, code=0) == pytest.approx(1, rel=0.01) and fingerprint() == before
