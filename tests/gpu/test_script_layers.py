"""Layers of known work in a script on a GPU."""

import json
import sys

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

SCRIPT = """
import torch
from torch import nn

class TinyOperators(nn.Module):
    def forward(self, x):
        small = torch.ones(4, device="cuda")
        for _ in range(5000):
            small = small * small
        return x

model = nn.Sequential(TinyOperators(), nn.Linear(8192, 8192, bias=False), nn.ReLU()).cuda()
x = torch.randn(8192, 8192, device="cuda")
for _ in range(60):
    model(x).sum().backward()
    model.zero_grad()
    torch.cuda.synchronize()
"""


def test_kernels_go_to_their_layers_and_meet_the_ceilings(cli, tmp_path, record_property):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    profile = json.loads(cli("profile", "--format", "json", "--", sys.executable, str(script)).out)
    record_property("layers", profile["layers"])
    record_property("ceilings", profile["ceilings"])
    tiny, product, activation = (next(layer for layer in profile["layers"] if layer["name"] == name) for name in "012")
    assert [tiny["bound"], product["bound"], activation["bound"]] == ["python", "arithmetic", "memory"]
    assert product["flops"] == pytest.approx(2 * 2 * 8192**3, rel=0.001)  # Its input needs no gradient.
    assert product["backward_s"] == pytest.approx(product["forward_s"], rel=0.3)
    assert product["compute_share"] > 0.6 and activation["bandwidth_share"] > 0.4
    assert (profile["ceilings"][0]["device"], profile["ceilings"][0]["dtype"]) == ("cuda:0", "float32")
