import pytest

from tests.harness import column, write

NETS = """
import torch
from torch import nn
from torch.nn import functional as F

class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 3)
    def forward(self, image, ids=None, *, mask=None):
        assert ids.dtype == torch.int64 and (mask is None or mask.dtype == torch.bool)
        return self.embed(ids).mean(1) + image.mean((2, 3))

class Parts(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 3)
        self.kind = kind
    def forward(self, x):
        y = super().forward(x)
        return {"features": x, "logits": y} if self.kind == "dict" else (x, [y])

class OwnLoss(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
    def forward(self, x, target=None):
        y = super().forward(x)
        return y if target is None else {"a": F.cross_entropy(y, target), "b": y.square().mean()}

class AlwaysLoss(OwnLoss):
    def forward(self, x, target):
        return F.cross_entropy(super().forward(x), target), x

class Strided(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 16, 16)
    def forward(self, x):
        return x + F.interpolate(super().forward(x), scale_factor=16)

def own_loss(output, target):
    with open("seen", "w") as file:
        print(type(output).__name__, list(target.shape), target.dtype, file=file)
    return output["logits"].sum()

def unreduced(output, target):
    return output["logits"]
"""


@pytest.fixture
def run(sweep):
    write("nets.py", NETS)
    return lambda name, *overrides: sweep(
        "model=custom", f"model.target=nets.py:{name}", "model.input=[batch,4]", "batch_size=2", *overrides
    )


def assert_ok(rows):
    assert set(column(rows, "status")) == {"ok"}, column(rows, "error")


IDS = "{shape:[batch,5],dtype:int64,high:50}"


@pytest.mark.parametrize(
    "inputs",
    [f"[[batch,3,chunk,chunk],{IDS}]", f"{{image:[batch,3,chunk,chunk],mask:{{shape:[batch],dtype:bool}},ids:{IDS}}}"],
)
def test_several_inputs_by_position_or_keyword(run, inputs):
    rows = run("Tokens", f"model.input={inputs}", "chunk_size=4x6", "precision=bf16", "optimize=default,jit")
    assert_ok(rows)
    assert (rows[0]["input_shape"][0], rows[0]["input_shape"][-1]) == ([2, 3, 4, 6], [2, 5])


def test_dict_and_tuple_outputs(run):
    assert_ok(run("Parts", "+model.kwargs.kind=dict", "model.task=classification"))
    assert_ok(run("Parts", "+model.kwargs.kind=tuple", "model.output=1"))
    (row,) = run("Parts", "+model.kwargs.kind=dict", "model.output=scores", "suite=train")
    assert "which has: features, logits" in row["error"]


def test_a_users_loss_gets_the_whole_output_and_the_labels(run, tmp_path):
    parts = ["+model.kwargs.kind=dict", "suite=train"]
    assert_ok(run("Parts", *parts, "model.loss=nets.py:own_loss", f"model.labels={IDS}"))
    assert (tmp_path / "seen").read_text() == "dict [2, 5] torch.int64\n"
    assert "one number" in run("Parts", *parts, "model.loss=nets.py:unreduced")[0]["error"]


def test_a_model_that_returns_its_loss(run):
    own_loss = ["model.loss=model", "model.task=classification"]
    inference, train = run("OwnLoss", *own_loss)
    assert_ok([inference, train])
    assert inference["output_shape"] == [2, 3]
    assert_ok(run("AlwaysLoss", *own_loss, "model.num_classes=3", "optimize=default,jit"))
    assert "Set model.num_classes" in run("AlwaysLoss", *own_loss)[1]["error"]


def test_a_chunk_that_does_not_suit_the_stride_gets_valid_neighbours(run):
    (row,) = run("Strided", "model.input=[batch,3,chunk,chunk]", "chunk_size=100", "suite=inference")
    assert row["status"] == "error" and row["error"].endswith("It takes 96 and 112.")
