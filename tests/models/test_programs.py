"""Models that are not a function in a file with a `forward`."""

import pytest
import torch

from bench_runner.core.errors import UsageError
from bench_runner.models.sources.build import build_model
from tests.harness import VERIFIED, column, config_of, experiment, kept
from tests.in_process import built
from tests.kept_models import mlp

INPUT = "model.input=[batch,4]"


@pytest.mark.quick
def test_a_dotted_target_is_the_same_experiment():
    sizes = ["model=custom", INPUT, "+model.kwargs={in_features:4,out_features:2}"]
    dotted, usual = (experiment(*sizes, f"model.target=torch.nn{mark}Linear") for mark in ".:")
    assert dotted.signature == usual.signature and build_model(dotted.config.model).module.out_features == 2


def test_another_method(sweep):
    ids = [*kept("Pools"), "model.input={shape:[batch,6],dtype:int64,high:5}", "suite=inference"]
    right, wrong = sweep(*ids, "model.method=embed,embd", "optimize=jit", base=VERIFIED)
    assert (right["verification"], right["output_shape"]) == ("passed", [1, 6, 8]), right["error"]
    assert "Did you mean embed" in wrong["error"]


def test_torchscript_scripted_traced_and_frozen(sweep):
    torch.jit.script(mlp()).save("scripted.pt")
    torch.jit.trace(mlp(), torch.ones(1, 4)).save("traced.ts")
    torch.jit.freeze(torch.jit.script(mlp().eval())).save("frozen.pt")
    rows = sweep("model=custom", INPUT, "model.target=scripted.pt,traced.ts", "precision=amp_bf16", base=VERIFIED)
    rows += sweep("model=custom", INPUT, "model.target=frozen.pt", "suite=inference")
    assert column(rows, "status") == ["ok"] * 5, column(rows, "error")
    assert column(rows, "parameters")[:4] == [67] * 4 and all(row["relative_error"] > 1e-4 for row in rows[:4])


@pytest.mark.slow
def test_an_exported_program_brings_its_example_and_does_not_train(sweep):
    torch.export.save(torch.export.export(mlp(), (torch.randn(3, 4),)), "program.pt2")
    inference, train = sweep("model=custom", "model.target=program.pt2", "optimize=jit", base=VERIFIED)
    assert (inference["verification"], inference["output_shape"]) == ("passed", [3, 3]), inference["error"]
    assert train["status"] == "unsupported" and "no training mode" in train["error"]


@pytest.mark.quick
def test_a_saved_model_enters_the_signature_by_its_contents():
    def signature():
        torch.jit.script(mlp()).save("model.pt")
        return experiment("model=custom", INPUT, "model.target=model.pt").signature

    assert signature() != signature()


@pytest.mark.quick
def test_a_pickled_module_needs_trust_and_weights_alone_are_no_model():
    torch.save(mlp(), "whole.pt"), torch.save(mlp().state_dict(), "weights.pt")
    with pytest.raises(Exception, match="trust_checkpoint"):
        build_model(config_of("model=custom", INPUT, "model.target=whole.pt").model)
    assert built("inference", "model=custom", INPUT, "model.target=whole.pt", "model.trust_checkpoint=true").facts
    with pytest.raises((UsageError, ValueError), match=r"model\.checkpoint"):
        build_model(config_of("model=custom", INPUT, "model.target=weights.pt").model)
