"""What `export` refuses, and what `check` finds."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import bench_runner
from tests.exporting.folders import BRIEFLY, alone
from tests.harness import QUICK, VERIFIED, exported, known, wait_until, write

ATTENTION = [*exported("Attention", "[batch,4,8]", wait_s=0.02), "variants=[model.kwargs.kind]"]
PROJECT = """
import functools
import torch
from torch import nn
import helpers

@torch.jit.script
def gate(x):
    return x * x.sigmoid()

@functools.lru_cache
def scale(width):
    return width**-0.5

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.older = nn.utils.weight_norm(nn.Linear(4, 4))
        self.last, self.act = torch.jit.script(nn.Linear(4, 2)), lambda x: helpers.twice(x)
        self.register_buffer("table", torch.load("table.pt"))

    def forward(self, x, mask):
        return self.last(self.act(gate(self.older(self.layer(x)))) * scale(4) * mask + self.table)
"""


def in_folder():
    return sorted(path.name for path in Path().iterdir() if path.name != "outputs")


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.slow
def test_a_projects_own_code_and_files_travel_with_it(exported_from):
    import torch

    write("project/model.py", PROJECT)
    write("project/helpers.py", "import model\ndef twice(x):\n    return 2 * x\n")
    torch.save(torch.arange(4.0), "table.pt")
    label = 'model.label=\'<b>|`x`""" [a](b)\''
    inputs = "model.input={x:[batch,4],mask:{shape:[batch,4],dtype:bool}}"
    exported_from("model=custom", "model.target=project/model.py:Net", inputs, label, "suite=inference")
    shutil.rmtree("project"), Path("table.pt").unlink(), shutil.move("out", "it's moved")
    alone(
        """
        net, x = model.load(), torch.randn(3, 4)
        last = original().inner.last
        assert error(net(mask=torch.zeros(3, 4).bool(), x=x), last(torch.arange(4.0)).expand(3, 2)) < 1e-6
        assert error(net(x, torch.ones(3, 4).bool()), original()(x, torch.ones(3, 4))) < 1e-6
        """,
        "it's moved",
    )
    assert Path("it's moved/README.md").read_text().startswith('# \\<b\\>\\|\\`x\\`""" [a\\](b)\n')


def test_a_mismatch_is_never_exported(sweep, cli):
    (row,) = sweep(*known("WrongWhenOptimized"), "suite=inference", "optimize=jit", base=VERIFIED)
    assert "its status is mismatch" in cli("export", row["signature"], "--out", "out", code=1).err
    assert sweep(*known("WrongWhenOptimized"), "suite=inference", "optimize=jit")[0]["status"] == "ok"  # unchecked
    assert "is a mismatch" in cli("export", row["signature"], "--out", "out", code=1).err
    assert in_folder() == []


def test_wrong_commands_leave_everything_as_it_was(sweep, cli):
    row, _ = sweep(*known("Scales"), "suite=inference", "batch_size=1,2")
    write("mine/notes.txt", "mine")
    for words, text in (
        (["export", row["signature"], "--out", "mine"], "is not overwritten"),
        (["export", row["signature"], "--out", "mine/notes.txt"], "is not overwritten"),
        (["tune", *known("Scales"), "--out", "mine"], "is not overwritten"),
        (["export", row["sweep_id"], "--out", "out"], "a sweep of 2 experiments"),
        (["export", row["signature"], "--out", "out", "--benchmark", "train"], "no train result"),
        (["export", row["signature"], "--out", "out", "precision=bf16"], "measure again"),
        (["export", "--out", "out"], "Name the signature"),
        (["check", "mine"], "has no export.json"),
    ):
        assert text in cli(*words, code=2).err
    assert "Cannot write" in cli("export", row["signature"], "--out", "mine/notes.txt/out", code=2).err
    assert in_folder() == ["mine"] and Path("mine/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_a_stopped_export_leaves_nothing(sweep, start):
    (row,) = sweep(*known("Scales"), "suite=inference")
    process = start("export", row["signature"], "--out", "out", "--untrained", "timing.budget_s=600")
    wait_until(lambda: list(Path().glob(".bench-runner-unfinished-*/**/model.py")))
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 1 and in_folder() == []


@pytest.mark.slow
def test_a_variant_has_its_first_values_weights_and_its_claim_is_checked(exported_from, cli):
    claim = exported_from(*ATTENTION, "+model.kwargs.kind=math,fused")
    assert claim["variant"] == {"model.kwargs.kind": "fused"} and claim["relative_error"] < 1e-5
    assert claim["baseline_time_s"] > 0.02 > claim["time_s"]
    assert f"{claim['speedup']:.2f}x" in Path("out/README.md").read_text()
    shutil.rmtree("outputs")
    record = json.loads(Path("out/export.json").read_text())
    record["measured"]["speedup"] = 2.0  # far below what no wait in place of 20 ms gives
    Path("out/export.json").write_text(json.dumps(record))
    result = json.loads(cli("check", "out", "--format=json", *BRIEFLY).out)
    assert (result["holds"], result["is_unsure"]) == (True, False)

    shutil.copytree("out", "slow"), shutil.copytree("out", "wrong"), shutil.copytree("out", "newer")
    program = "model = measured_module()"
    edit("slow/model.py", program, "model = lambda x, net=measured_module(): __import__('time').sleep(0.1) or net(x)")
    assert "the claim is 2.00x" in cli("check", "slow", *BRIEFLY, code=1).out
    edit("wrong/model.py", program, "model = lambda x, net=measured_module(): net(x) * 1.01")
    found = bench_runner.check("wrong", *BRIEFLY, progress=False)
    assert not found["holds"] and found["relative_error"] == pytest.approx(0.01, rel=1e-3)
    edit("newer/model.py", "{'torch': '2.", "{'torch': '9.")
    assert "needs torch 9." in cli("check", "newer", *BRIEFLY, code=1).out
    assert not Path("outputs").exists()


def test_tune_exports_its_answer(cli):
    setting = ["optimize=default", "precision=fp32"]
    answer = json.loads(
        cli("tune", *known("Scales"), *QUICK, *setting, "--max-size=2", "--out=out", "--format=json").out
    )
    assert answer["export"]["signature"] == answer["best"]["signature"]
    alone("assert model.load()(torch.ones(3, 4)).shape == (3, 4)")
