"""Each mode's export gives the original's output, at other sizes too, and leaves the process as it was."""

from pathlib import Path

import pytest

from tests.exporting.folders import alone
from tests.harness import convnet, exported, known, needs

RUNTIMES = [
    pytest.param(name, marks=[needs(name, "onnxscript"), pytest.mark.slow]) for name in ("onnxruntime", "openvino")
]
USE = """
    import contextlib, os
    from torch._dynamo.utils import counters

    def switches():
        backends = torch.backends
        return (
            torch.get_num_threads(), torch.is_grad_enabled(), torch.get_float32_matmul_precision(), torch.istft,
            backends.mkldnn.conv.fp32_precision, backends.cudnn.allow_tf32, torch._inductor.config.freezing,
            torch._dynamo.config.recompile_limit, torch._C._jit_set_autocast_mode(True), dict(os.environ),
            str(model.HERE) in sys.path, torch.get_rng_state().tolist(),
        )

    plain, inputs = original(), [torch.randn(size, 3, 8, 8) for size in (2, 1, 5)]
    inputs.append(torch.randn(8, 8, 3, 2).permute(3, 2, 1, 0).requires_grad_())
    wanted, short, wanted_short = list(map(plain, inputs)), inputs[0][..., :6], plain(inputs[0][..., :6])
    large = torch.randn(2, 3, 9, 9)
    wanted_large = plain(large)
    torch.set_num_threads(2)
    torch.set_float32_matmul_precision("medium")
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    before = switches()
    net = model.load()
    graphs = counters["stats"]["unique_graphs"]
    for x, y in zip(inputs, wanted):
        assert error(net(x), y) < {tolerance}
    with torch.inference_mode(), torch.autocast("cpu"):
        assert error(net(input=inputs[0].double()), wanted[0]) < {tolerance}
    with pytest.warns(UserWarning, match="run in eager PyTorch") if {is_fixed} else contextlib.nullcontext():
        assert error(net(short), wanted_short) < {tolerance}
    assert error(net(large), wanted_large) < {tolerance}
    assert model.calls(net)["original"] == 2 * {is_fixed}
    assert counters["stats"]["unique_graphs"] == graphs and bool(graphs) == {compiles}
    with torch.no_grad():
        assert error(model.apply(plain)(inputs[0]), wanted[0]) < {tolerance} and model.calls(plain)["fast"] == 1
    assert switches() == before, [pair for pair in zip(before, switches()) if pair[0] != pair[1]]
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def use(mode, tolerance):
    is_fixed = mode not in ("default", "channels_last")
    compiles = mode.startswith("compile")
    alone(USE.format(tolerance=tolerance, is_fixed=is_fixed, compiles=compiles))


@pytest.mark.parametrize("mode", ["jit", *map(slow, ["channels_last", "compile", "aot"]), *RUNTIMES])
def test_in_fp32(exported_from, mode):
    claim = exported_from(*convnet(), "suite=inference", "batch_size=2", f"optimize={mode}")
    assert claim["relative_error"] < 1e-5 and claim["speedup"] > 0
    use(mode, 1e-5)
    requirements = [line.partition("==")[0] for line in Path("out/requirements.txt").read_text().splitlines()]
    assert "torch" in requirements
    if mode in ("onnxruntime", "openvino"):
        assert mode in requirements
    assert not {"bench-runner", "onnxscript", "nncf", "pydantic"} & set(requirements)


@pytest.mark.parametrize(("precision", "mode"), [("bf16", "default"), ("amp_bf16", "default"), ("amp_bf16", "jit")])
@pytest.mark.slow
def test_in_bf16(exported_from, precision, mode):
    claim = exported_from(*convnet(), "suite=inference", "batch_size=2", f"optimize={mode}", f"precision={precision}")
    assert 1e-4 < claim["relative_error"] < 5e-2
    use(mode, 5e-2)


@pytest.mark.parametrize(
    "mode", [*(pytest.param(name, marks=needs("torchao")) for name in ("default", "compile")), *RUNTIMES]
)
@pytest.mark.slow
def test_in_int8(exported_from, mode):
    data = ["data=custom", f"data.target={Path(__file__).parents[1]}/exported_models.py:vectors"]
    claim = exported_from(
        *exported("Outlier", "[batch,64]"), *data, "batch_size=4", f"optimize={mode}", "precision=int8"
    )
    assert "layers.2" in claim["float_layers"] and 0.99 < claim["cosine_similarity"] < 1 - 1e-7
    assert claim["verified_items"] == 32 and not claim["warnings"]
    alone("""
        x = torch.randn(9, 64).clamp(-3, 3)  # A value beyond the calibrated range would run in fp32.
        assert 1e-3 < error(model.load()(x), original()(x)) < 0.2
    """)


@needs("openvino", "onnxscript")
@pytest.mark.slow
def test_a_program_survives_a_signal_after_it_has_dropped_its_models(exported_from):
    exported_from(*convnet(), "suite=inference", "batch_size=2", "optimize=openvino")
    alone("""
        import gc, signal
        first, second, seen = model.load(), model.load(), []
        del first
        gc.collect()
        del second
        gc.collect()
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        signal.raise_signal(signal.SIGUSR1)
        assert seen
    """)


@pytest.mark.slow
def test_repeated_blocks_are_compiled_on_loading(exported_from):
    exported_from(*exported("blocks"), "optimize=compile_regional")
    alone("""
        from torch._dynamo.utils import counters
        net, x = model.load(), torch.randn(3, 16)
        assert counters["stats"]["unique_graphs"] == 2
        assert error(net(x), original()(x)) < 1e-5 and counters["stats"]["unique_graphs"] == 2
    """)


@needs("onnxruntime", "onnxscript")
@pytest.mark.slow
def test_an_output_keeps_its_form_and_a_batch_that_cannot_be_cut_is_not(exported_from):
    exported_from(*exported("Nested"), "batch_size=2", "optimize=onnxruntime")
    alone("""
        net, x = model.load(), torch.randn(3, 16)
        ours, theirs = net(x[:2]), original()(x[:2])
        assert (type(ours).__name__, ours.name, ours.kept["none"]) == ("Result", "result", None)
        assert error(ours.kept["large"], theirs.kept["large"]) < 1e-5
        with pytest.warns(UserWarning, match="eager PyTorch"):
            assert error(net(x).kept["large"], original()(x).kept["large"]) < 1e-5
    """)


@needs("onnxruntime", "onnxscript")
@pytest.mark.slow
def test_a_model_with_a_state_starts_afresh_and_takes_one_shape(exported_from):
    exported_from(*exported("Remembers"), "batch_size=2", "optimize=onnxruntime")
    alone("""
        net, plain = model.load(), original()
        assert not plain.last.any()
        for x in torch.randn(3, 2, 16):
            assert error(net(x.clone()), plain(x.clone())) < 1e-5
        with pytest.raises(ValueError, match="keeps a state"):
            net(torch.randn(1, 16))
    """)


@pytest.mark.parametrize(
    ("precision", "mode"), [("fp16", "channels_last"), slow("amp_bf16", "jit"), slow("fp32", "compile")]
)
def test_a_training_setting_wraps_the_users_own_model_and_step(exported_from, precision, mode):
    claim = exported_from(*convnet(), "suite=train", "batch_size=4", f"precision={precision}", f"optimize={mode}")
    assert claim["benchmark"] == "train" and (claim["relative_error"] < 1e-5) == (precision == "fp32")
    alone(f"""
        import copy
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        plain = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 2))
        net, start, types = copy.deepcopy(plain), plain[2].weight.detach().clone(), set()
        def loss_of(forward, x, target):
            types.add((output := forward(x)).dtype)
            return torch.nn.functional.mse_loss(output.float(), target) / 8
        optimizer = torch.optim.SGD(plain.parameters(), 0.5, momentum=0.5)
        step = model.wrap(net, torch.optim.SGD(net.parameters(), 0.5, momentum=0.5), loss_of)
        for size in (6, 6, 6, 5):
            x, target = torch.randn(size, 1, 4, 4), torch.randn(size, 2)
            loss = step(x, target)
            (wanted := torch.nn.functional.mse_loss(plain(x), target) / 8).backward()
            optimizer.step(), optimizer.zero_grad()
            assert error(loss, wanted) < 0.03
        assert error(net[2].weight.float() - start, plain[2].weight - start) < 0.03
        assert types == {{torch.{ {"fp16": "float16", "amp_bf16": "bfloat16", "fp32": "float32"}[precision] }}}
        assert counters["stats"]["unique_graphs"] == {int(mode == "compile")}
    """)


@pytest.mark.slow
def test_wrong_input_is_refused_with_what_is_wanted(exported_from):
    exported_from(*known("linear", "[batch,8]", size=8), "suite=inference", "optimize=jit")
    alone("""
        net = model.load()
        for kind, text, given in (
            (ValueError, r"input must have the shape .batch, 8., .* not .1, 9.", [torch.zeros(1, 9)]),
            (TypeError, "must hold torch.float32, not torch.uint8", [torch.zeros(1, 8).byte()]),
            (TypeError, "must be a torch.Tensor, not list", [[1.0] * 8]),
            (TypeError, "too many positional arguments", [torch.zeros(1, 8)] * 2),
        ):
            with pytest.raises(kind, match=text):
                net(*given)
        assert net(torch.zeros(0, 8)).shape == original()(torch.zeros(0, 8)).shape and not model.calls(net)["fast"]
    """)
