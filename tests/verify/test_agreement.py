import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch

from bench_runner.portable.outputs import named_values
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.layer_sensitivity import layer_effects
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs
from bench_runner.verify.checks.weights import check_generator

pytestmark = pytest.mark.quick
T = torch.tensor


def compare(candidate, reference, task="generic"):
    records = RecordedOutputs(), RecordedOutputs()
    for record, output in zip(records, (candidate, reference), strict=True):
        record.add_output(output, None)
    return compare_outputs(*records, task)


def findings(candidate, reference):
    return {
        name: finding["obstacle"] or finding["error"]
        for name, finding in compare(candidate, reference)["findings"].items()
    }


def test_known_differences():
    assert compare(T([3.0, 4.5]), T([3.0, 4.0]), "separation")["columns"] == {
        "relative_error": 0.1, "max_abs_diff": 0.5, "mean_abs_diff": 0.25,
        "output_min": 3.0, "output_max": 4.5, "snr_db": pytest.approx(20),
    }  # fmt: skip
    assert compare(T([[1.0, 0], [1, 0]]), T([[1.0, 0], [0, 1]]), "classification")["columns"]["label_agreement"] == 0.5
    assert findings([T([1e9]), T([2e-9])], [T([1e9]), T([1e-9])]) == {"output 0": 0, "output 1": pytest.approx(1)}
    assert findings(T([1e-30]), T([0.0])) == {"output": 1}
    assert findings(T([10**9, 5]), T([10**9, 4])) == {"output": 0.5}
    assert findings(T([3 + 4j]), T([3 - 4j])) == {"output": 1.6}
    assert findings(torch.eye(2).to_sparse() * 2, torch.eye(2)) == {"output": 1}


@pytest.mark.parametrize("mask", [-math.inf, -1e4, torch.finfo(torch.float32).min])
def test_masks_are_equal_whatever_number_stands_for_them(mask):
    assert findings(T([3.0, -65504]).half(), T([2.0, mask])) == {"output": 0.5}
    assert "lacks" in findings(T([2.0, 0]), T([2.0, mask]))["output"]


def test_what_cannot_be_subtracted():
    assert "shape [1]" in findings(T([1.0]), T([1.0, 1.0]))["output"]
    assert "NaN" in findings(T([math.nan]), T([1.0]))["output"]
    assert compare(T([math.nan]), T([1.0]))["findings"]["output"]["has_nan"]
    assert not compare(T([1.0]), T([1.0, 1.0]))["findings"]["output"]["has_nan"]
    assert "lacks" in findings(T([1, -math.inf]), T([1, math.inf]))["output"]
    assert findings({"a": T(1.0)}, {"a": T(1.0), "b": T(1.0)}) == {"output a": 0, "output b": "is missing"}
    with pytest.raises(ValueError, match="Even in eager fp32"):
        compare(T([1.0]), T([math.nan]))


def test_everything_in_an_output_is_found_and_named():
    @dataclass(slots=True)
    class Result:
        cache: object
        text: str

    cache = SimpleNamespace(keys=[T(1.0)], owner=torch.nn.Linear(1, 1))
    output = {"result": Result(cache, "é"), "rest": (None, 0.5, numpy.ones(2))}
    assert {name: value.tolist() for name, value in named_values(output)} == {
        "result.cache.keys.0": 1, "result.text": [195, 169], "rest.1": 0.5, "rest.2": [1, 1]
    }  # fmt: skip


@pytest.mark.parametrize("finish", [lambda y: y, torch.Tensor.detach], ids=["by gradients", "by trials"])
def test_a_layers_effect_is_its_share_in_the_output(finish):
    torch.manual_seed(0)
    net = torch.nn.ModuleDict({name: torch.nn.Linear(256, 256, bias=False) for name in ("loud", "quiet", "unused")})
    x = torch.randn(4, 256)
    effects = layer_effects(net, lambda: finish(net.loud(x) + 1e-3 * net.quiet(x)), check_generator())
    assert effects == pytest.approx({"loud": 1, "quiet": 1e-3}, rel=0.2)
