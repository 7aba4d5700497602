import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench_runner.exporting.export import _card_of
from tests.exporting.folders import BRIEFLY
from tests.harness import QUICK, VERIFIED, needs, tricky, write
from tests.hub.tiny import saved

NET = """
import torch
def seeded():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
def loaded():
    (net := seeded()).load_state_dict(torch.load("weights.pt"))
    return net
class Noisy(torch.nn.Linear):
    def forward(self, x):
        import os
        return super().forward(x) + os.getpid() % 97 + torch.tensor(list(os.urandom(3))).float()
def noisy():
    return Noisy(8, 3)
"""


@pytest.fixture
def model():
    write("net.py", NET)
    torch.save(
        torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)).state_dict(), "weights.pt"
    )
    return lambda name: ["model=custom", f"model.target=net.py:{name}", "model.input=[batch,8]", "suite=inference"]


def test_a_builder_whose_weights_change_with_the_seed_is_untrained(model, sweep, cli):
    seeded, loaded = (sweep(*VERIFIED, *model(name), "optimize=jit")[0] for name in ("seeded", "loaded"))
    assert (seeded["seeded_weights"], loaded["seeded_weights"]) == (1, 0)
    assert "--untrained" in cli("export", seeded["signature"], "--out=out", code=2).err and not Path("out").exists()
    assert (
        json.loads(cli("export", seeded["signature"], "--out=a", "--untrained", "--format=json", *BRIEFLY).out)[
            "weights"
        ]
        == "untrained"
    )
    cli("export", loaded["signature"], "--out=b", *BRIEFLY)


def test_a_checkpoint_with_several_sets_needs_a_choice(model, sweep, cli):
    weights = torch.load("weights.pt")
    torch.save({"model": weights, "ema": {name: 2 * x for name, x in weights.items()}}, "both.pt")
    (row,) = sweep(*model("seeded"), "model.checkpoint=both.pt")
    assert "model.checkpoint_key, one of: model, ema" in cli("export", row["signature"], "--out=out", code=2).err
    (row,) = sweep(*model("seeded"), "model.checkpoint=both.pt", "model.checkpoint_key=ema")
    cli("export", row["signature"], "--out=out", *BRIEFLY)


@needs("onnxruntime")
@pytest.mark.parametrize("verifies", ["true", "false"])
@pytest.mark.slow
def test_int8_on_noise_is_not_exported(model, sweep, cli, verifies):
    (row,) = sweep(*model("loaded"), "optimize=onnxruntime", "precision=int8", f"verify.enabled={verifies}")
    assert row["status"] == "ok" and "only on noise" in cli("export", row["signature"], "--out=out", code=1).err


def test_an_unstable_row_is_not_exported(model, sweep, cli):
    (row,) = sweep(*VERIFIED, *model("noisy"), "precision=amp_bf16")
    assert row["verification"] == "unstable"
    assert "differs from itself" in cli("export", row["signature"], "--out=out", "--untrained", code=1).err


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--out=out"], "--untrained"),
        (["--out=net.py/out", "--untrained"], "Cannot write"),
        (["--out=out", "suite=generate"], "generate"),
    ],
)
def test_tune_refuses_at_once_what_it_could_not_export(model, cli, more, cause):
    assert cause in cli("tune", *QUICK, *model("seeded"), *more, code=2).err
    assert not list(Path().glob("outputs/xps/*/runs/*"))


def test_a_text_file_over_the_limit_is_refused_at_once(cli):
    write("texts.txt", "a line\n" * 3_000_000)
    assert "larger than the limit" in cli(*QUICK, *saved("BertModel"), "verify.input=texts.txt", code=2).err


def test_a_real_example_is_not_called_noise(sweep, cli):
    (row,) = sweep(*tricky("QueryAndKey", example="cooled"), "suite=inference", "optimize=jit")
    out = cli("export", row["signature"], "--out=out", "--untrained", *BRIEFLY).out
    assert json.loads(Path("out/export.json").read_text())["measured"]["input"] == "the model's example"
    assert "On noise" not in out and "example" in out.partition("  On ")[2]


@pytest.mark.quick
def test_an_export_takes_the_card_that_was_measured_under_its_number_of_today():
    devices = SimpleNamespace(
        gpus=[{"device": f"cuda:{n}", "device_uuid": uuid} for n, uuid in enumerate("ab")], resolve=str
    )
    assert _card_of({"device": "cuda:0", "device_uuid": "b"}, devices) == "cuda:1"
    assert _card_of({"device": "cuda:1", "device_uuid": "of another machine"}, devices) == "cuda:1"
