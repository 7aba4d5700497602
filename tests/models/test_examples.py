import argparse

import numpy
import pytest
import torch

import bench_runner
from bench_runner.core.errors import UsageError
from bench_runner.portable.outputs import main_output
from tests import kept_models
from tests.harness import QUICK, VERIFIED, column, experiment, kept, needs
from tests.in_process import built

POOLS = kept("Pools")
EXAMPLE = {
    "ids": torch.tensor([[1, 2, 4], [3, 0, 0]]),
    "extras": {"lengths": torch.tensor([3, 1]), "parts": [torch.tensor([[0.25], [0.75]])]},
    "scale": 2.0,
    "how": "mean",
}
SEEN = {"ids": [[1, 2, 4], [3, 0, 0]], "lengths": [3, 1], "scale": 2.0, "how": "mean"}


def test_a_function_gets_the_sizes_and_its_nesting_survives_a_trace(sweep):
    rows = sweep(*kept("Pools", "padded"), "batch_size=3", "chunk_size=7", "optimize=jit", base=VERIFIED)
    assert column(rows, "verification") == ["passed"] * 2, column(rows, "error")
    assert (rows[0]["input_shape"], rows[0]["output_shape"]) == ([[3, 7], [3], [3, 1]], [3, 3])


@needs("onnxruntime", "onnxscript")
@pytest.mark.slow
def test_a_nested_example_runs_in_a_runtime(sweep):
    (row,) = sweep(*kept("Pools", "padded"), "batch_size=2", "suite=inference", "optimize=onnxruntime", base=VERIFIED)
    assert row["verification"] == "passed", row["error"]


def test_a_value_that_a_trace_would_bake_in_stays_in_python(sweep):
    (row,) = sweep(*kept("BakesInLengths", "padded"), "batch_size=4", "suite=inference", "optimize=jit", base=VERIFIED)
    assert row["verification"] == "passed" and row["fast_parts"] and "kept_models.py:" in row["warnings"]


def test_a_saved_example_reaches_the_model_as_it_is_and_gives_the_batch(sweep):
    torch.save(EXAMPLE, "example.pt")
    (row,) = sweep(*POOLS, "+model.kwargs.sees=true", "model.example=example.pt", "suite=inference")
    assert (row["status"], row["batch_size"]) == ("ok", 2), row["error"]
    assert kept_models.notes() and all(seen == SEEN for seen in kept_models.notes())


@pytest.mark.quick
def test_another_batch_size_repeats_its_items_and_says_so():
    torch.save(EXAMPLE, "example.pt")
    benchmark = built("inference", *POOLS, "model.example=example.pt", "batch_size=5")
    assert sorted(benchmark.inputs[1].tolist()) == [1, 1, 3, 3, 3] and "repeats them" in benchmark.warnings[0]


@pytest.mark.quick
def test_a_file_enters_the_signature_by_its_contents():
    torch.save(EXAMPLE, "a.pt"), torch.save(EXAMPLE, "same.pt"), torch.save(EXAMPLE | {"scale": 3.0}, "other.pt")
    a, same, other = (
        experiment(*POOLS, f"model.example={name}.pt", "batch_size=2").signature for name in ("a", "same", "other")
    )
    assert a == same != other


@pytest.mark.parametrize("file", ["x.npy", "big_endian.npy", "by_place.npz", "by_name.npz", "x.safetensors"])
@pytest.mark.quick
def test_each_kind_of_file(file):
    x = numpy.arange(8.0).reshape(2, 4)
    numpy.save("x.npy", x), numpy.save("big_endian.npy", numpy.asfortranarray(x.astype(">f4")))
    numpy.savez("by_place.npz", x), numpy.savez_compressed("by_name.npz", input=x)
    pytest.importorskip("safetensors.numpy").save_file({"input": x}, "x.safetensors")
    (given,) = built("inference", *kept("mlp"), f"model.example={file}", "batch_size=2").inputs
    assert given.dtype == torch.float32 and given.tolist() == x.tolist()


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_file_that_can_run_code_needs_trust(tmp_path):
    torch.save({"input": torch.ones(1, 4), "options": RunsCode()}, "example.pt")
    with pytest.raises(UsageError, match="trust_checkpoint"):
        experiment(*kept("mlp"), "model.example=example.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "key"), [("mlp", "task=classification"), ("EndsWithLoss", "loss=model")])
@pytest.mark.quick
def test_a_batchs_labels_are_the_target_in_training(name, key):
    benchmark = built("train", *kept(name, "labelled"), f"model.{key}", "batch_size=5", "seed=3")
    torch.manual_seed(3)
    x, y = kept_models.labelled(5)
    expected = torch.nn.functional.cross_entropy(main_output(benchmark.eager_module(x), None), y).item()
    benchmark.sample(1)
    assert benchmark._loss.item() == pytest.approx(expected)


@pytest.mark.quick
def test_an_example_that_does_not_fit_names_the_parameters():
    with pytest.raises(TypeError, match=r"does not fit forward\(ids, extras, scale, how\)"):
        built("inference", *kept("Pools", "pictures"))
    with pytest.raises(UsageError, match="not both"):
        experiment(*kept("mlp", "pictures"), "model.input=[batch,4]")


def test_benchmark_keeps_the_values_if_asked(warm_server):
    class Needs(torch.nn.Module):
        def forward(self, lengths, options=None):
            assert lengths.tolist() == [7, 9] and (options is None or options.how == "mean")
            return lengths.float()

    def run(example, **options):
        return bench_runner.benchmark(Needs(), example, *QUICK, suite="inference", progress=False, **options).iloc[0]

    lengths = torch.tensor([7, 9])
    shaped, valued, other = run(lengths), run(lengths, keep_values=True), run(lengths + 1, keep_values=True)
    assert (shaped.status, valued.status, other.status) == ("error", "ok", "error")
    assert valued.signature != other.signature and run(lengths, keep_values=True).signature == valued.signature
    with_object = run((lengths, argparse.Namespace(how="mean")))
    assert with_object.status == "ok" and '"trust_checkpoint":false' in with_object.config.replace(" ", "")


@pytest.mark.slow
def test_an_export_takes_the_arguments_that_the_example_gave(cli, tmp_path, monkeypatch):
    model = [*kept("Pools", "padded"), "suite=inference", "batch_size=2", *QUICK]
    cli(*model, "optimize=jit")
    cli(
        "export",
        experiment(*model, "optimize=jit").signature,
        "--out",
        "nested_export",
        "--untrained",
        "timing.iterations=2",
    )
    monkeypatch.syspath_prepend(tmp_path)
    from nested_export import model as exported

    fast, example = exported.load(), kept_models.padded(2)
    torch.manual_seed(0)
    torch.testing.assert_close(fast(**example), kept_models.Pools()(**example))
    other = example | {"scale": 3.0}
    torch.manual_seed(0)
    torch.testing.assert_close(fast(**other), kept_models.Pools()(**other))
